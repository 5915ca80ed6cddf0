"""Records and checks one training step of the pretrained distilbert/distilgpt2, which it downloads.

It needs a Python with transformers: GRADSAN_THIRD_PARTY_PYTHON, or the one that runs it.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from processes import GRADSAN, measure

STEP = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
text = "A wrong gradient rarely crashes a program. The model just trains worse, and nobody knows why. " * 20
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokens = tokenizer(text, return_tensors="pt").input_ids[:, :256].view(2, 128)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
model(tokens, labels=tokens).loss.backward()
optimizer.step()
"""

python = os.environ.get("GRADSAN_THIRD_PARTY_PYTHON", sys.executable)
if subprocess.run([python, "-c", "import transformers"], capture_output=True, check=False).returncode:
    print("skipped: set GRADSAN_THIRD_PARTY_PYTHON to a Python that has transformers")
    sys.exit()

with tempfile.TemporaryDirectory() as folder:
    program, trace = Path(folder, "step.py"), Path(folder, "step.gradtrace")
    program.write_text(STEP)
    measure(python, program)  # so that the download is not timed
    rows = {
        "plain program": measure(python, program),
        "gradsan record": measure(GRADSAN, "record", "--python", python, "-o", trace, program),
        "gradsan check": measure(GRADSAN, "check", "--strict", trace, show=True),
    }
    for name, (seconds, memory) in rows.items():
        print(f"{name:15} {seconds:6.1f} s {memory:6.0f} MiB")
    print(f"values file: {Path(f'{trace}.values').stat().st_size / 2**20:.0f} MiB")
