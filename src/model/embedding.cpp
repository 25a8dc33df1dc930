#include "model/embedding.hpp"

#include <utility>

#include "model/images.hpp"

namespace shardwise {

Assembly table_rows(const char* module, int rows, Range taken, int width, MatrixFormat format) {
  return {.outputs = padded(taken.size()),
          .inputs = padded(width),
          .format = format,
          .pieces = {{module, select_range(rows, taken), all_inputs(width, format)}}};
}

bool projects_embeddings(const ModelSpec& spec) { return spec.embedding != spec.hidden; }

Assembly vocabulary_rows(const char* module, const Declarations& out, MatrixFormat format) {
  Assembly rows = table_rows(module, out.spec.vocabulary, out.shard.vocabulary, out.spec.embedding, format);
  rows.is_vocabulary = true;
  return rows;
}

Embedding::Embedding(Declarations& out) : spec_(out.spec) {
  const auto table = [&](const char* module, int rows, Range taken) {
    return Table{out.matrix(table_rows(module, rows, taken, spec_.hidden)), taken};
  };
  tables_.token_scale = spec_.embedding_scale;
  tables_.tokens = {out.token_table(vocabulary_rows("tokens", out, spec_.token_format)), out.shard.vocabulary};
  if (spec_.learned_positions) tables_.positions = table("positions", spec_.context, out.shard.positions);
  if (spec_.token_types > 0) tables_.token_types = table("token_types", spec_.token_types, out.shard.token_types);
  if (out.shard.rank == 0) given_ = out.scratch(DType::Float32, padded(spec_.embedding), 1, Arena::Given);
  if (!projects_embeddings(spec_)) return;
  project_in_.weight = out.matrix(whole_matrix("project_in", spec_.hidden, spec_.embedding));
  out.product(project_in_);
  narrow_ = out.scratch(padded(spec_.embedding));
}

BlockOutput Embedding::forward(const StepContext& step) const {
  Backend& backend = step.backend;
  Rows given;
  if (step.collective.rank() == 0 && !step.batch.embeddings.empty()) {
    given = step.scratch(given_);
    backend.upload(std::as_bytes(std::span(step.batch.embeddings)), given.data);
  }
  const Partials partials = step.partials();
  const Rows all_parts = partials.all();
  Tables others = tables_;
  const Tables tokens{.tokens = std::exchange(others.tokens, {}), .token_scale = tables_.token_scale};
  if (projects_embeddings(spec_)) {
    backend.embed(step, tokens, given, step.scratch(narrow_));
    backend.linear(step.scratch(narrow_), project_in_, partials.first);
    backend.embed(step, others, partials.first, all_parts);
  } else if (spec_.token_types > 0) {
    // Of three terms, the two that always share a rank come first. The sum is then the same wherever the token is.
    backend.embed(step, others, given, partials.first);
    backend.embed(step, tokens, partials.first, all_parts);
  } else {
    backend.embed(step, tables_, given, all_parts);
  }
  place_images(step, partials);
  return {partials};
}

}  // namespace shardwise
