#include "cli/completion.hpp"

#include <fmt/format.h>

#include "cli/commands.hpp"
#include "cli/options.hpp"

namespace gradsan::cli {
namespace {

std::string words(const std::vector<std::string_view>& list) { return fmt::to_string(fmt::join(list, " ")); }

// `text` for the inside of single quotes, without the characters that the shells' own syntax claims.
std::string description(std::string_view text) {
  std::string result(text.substr(0, text.find_first_of("(;")));
  std::erase_if(result, [](char letter) { return letter == '\'' || letter == ':'; });
  return result.substr(0, result.find_last_not_of(' ') + 1);
}

// Where it offers no word, bash falls back on file names.
std::string bash_script() {
  std::string names;
  std::string options;
  std::string operands;
  for (const Command& command : all_commands()) {
    names += fmt::format("{} ", command.name);
    options += fmt::format("      {}) words='", command.name);
    for (const Option* option : options_in(command.groups)) options += fmt::format("--{} ", option->name);
    options += "' ;;\n";
    if (const auto choices = choices_for(command.operands); !choices.empty()) {
      operands += fmt::format("      {}:*) words='{}' ;;\n", command.name, words(choices));
    }
  }
  for (const Option& option : all_options()) {
    if (const auto choices = choices_for(option.operand); !choices.empty()) {
      operands.insert(0, fmt::format("      *:--{}) words='{}' ;;\n", option.name, words(choices)));
    }
  }
  return fmt::format(R"(_gradsan() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} words=
  if ((COMP_CWORD == 1)); then
    words='{}--help --version'
  elif [[ $word == -* ]]; then
    case ${{COMP_WORDS[1]}} in
{}    esac
  else
    case ${{COMP_WORDS[1]}}:${{COMP_WORDS[COMP_CWORD - 1]}} in
{}    esac
  fi
  COMPREPLY=($(compgen -W "$words" -- "$word"))
}}
complete -o default -F _gradsan gradsan
)",
                     names, options, operands);
}

std::string zsh_action(std::string_view operand) {
  const auto choices = choices_for(operand);
  return choices.empty() ? "_files" : fmt::format("({})", words(choices));
}

std::string zsh_script() {
  std::string names;
  std::string cases;
  for (const Command& command : all_commands()) {
    names += fmt::format("\n      '{}:{}'", command.name, description(command.summary));
    cases += fmt::format("    {}) _arguments", command.name);
    for (const Option* option : options_in(command.groups)) {
      const std::string value =
          option->operand.empty() ? "" : fmt::format(":{}:{}", option->operand, zsh_action(option->operand));
      cases += fmt::format(" \\\n      '*--{}[{}]{}'", option->name, description(option->help), value);
    }
    cases += fmt::format(" \\\n      '*:argument:{}' ;;\n", zsh_action(command.operands));
  }
  return fmt::format(R"(#compdef gradsan
_gradsan() {{
  if ((CURRENT == 2)); then
    local -a subcommands=({})
    _describe command subcommands
    return
  fi
  shift words
  ((CURRENT--))
  case $words[1] in
{}  esac
}}
if [[ $funcstack[1] == _gradsan ]]; then _gradsan "$@"; else compdef _gradsan gradsan; fi
)",
                     names, cases);
}

std::string fish_script() {
  std::string script;
  for (const Command& command : all_commands()) {
    script += fmt::format("complete -c gradsan -n __fish_use_subcommand -f -a {} -d '{}'\n", command.name,
                          description(command.summary));
    const std::string head =
        fmt::format("complete -c gradsan -n '__fish_seen_subcommand_from {}'", command.name);
    if (const auto choices = choices_for(command.operands); !choices.empty()) {
      script += fmt::format("{} -f -a '{}'\n", head, words(choices));
    }
    for (const Option* option : options_in(command.groups)) {
      const auto choices = choices_for(option->operand);
      std::string value = option->operand.empty() ? "" : " -r";
      if (!choices.empty()) value = fmt::format(" -x -a '{}'", words(choices));
      script += fmt::format("{} -l {}{} -d '{}'\n", head, option->name, value, description(option->help));
    }
  }
  return script;
}

}  // namespace

std::string completion_script(std::string_view shell) {
  require_choice("SHELL", shell);
  if (shell == "bash") return bash_script();
  return shell == "zsh" ? zsh_script() : fish_script();
}

}  // namespace gradsan::cli
