#pragma once

#include "ir/graph.h"

/// Finds composites that a program writes out, so that a device can use its kernel for them. These
/// passes come first, while the graph still has the form that its front end gave it.
namespace envoi::passes {

/// exp(x - max(x)) / sum(exp(x - max(x))), along the last axis.
ir::Graph recognize_softmax(const ir::Graph& graph);

/// x * rsqrt(mean(x * x) + epsilon) * weight, along the last axis.
ir::Graph recognize_rms_norm(const ir::Graph& graph);

/// Turns the concat(-upper, lower) * sin of a rotary embedding (RoPE) into a view, which fuses.
ir::Graph recognize_rope(const ir::Graph& graph);

/// softmax(scale * q @ k + biases) @ v, with grouped-query attention (GQA) where heads repeat.
ir::Graph recognize_attention(const ir::Graph& graph);

/// In GQA that cannot be one node, such as that with capped scores, stacks the queries of a group
/// as the rows of one matmul, so that keys and values are not repeated.
ir::Graph stack_grouped_queries(const ir::Graph& graph);

/// Drops a half type's division by 1, with its two casts, and moves a number that scales an
/// Attention's queries into its own scale. Unlike the others, it takes a simplified graph.
ir::Graph drop_scales(const ir::Graph& graph);

}  // namespace envoi::passes
