// The whole engine, except for the Catch2 matcher in gradsan/catch.hpp.
#pragma once

#include "gradsan/autograd.hpp"
#include "gradsan/gradcheck.hpp"
#include "gradsan/math.hpp"
#include "gradsan/nn.hpp"
#include "gradsan/ops.hpp"
#include "gradsan/optim.hpp"
#include "gradsan/rearrange.hpp"
#include "gradsan/record.hpp"
#include "gradsan/reductions.hpp"
#include "gradsan/tensor.hpp"
#include "gradsan/transforms.hpp"
