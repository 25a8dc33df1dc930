#pragma once

#include <optional>
#include <vector>

#include "model/spec.hpp"

namespace shardwise {

inline constexpr const char* kDraftPrefix = "draft.";  // Of a drafter's canonical tensors.

enum class DraftKind : uint8_t {
  Model,  // A smaller model, which reads only tokens.
  Mtp,    // Layers on fc([token_norm(the next token's embedding), state_norm(state)]). The first state is the only tap.
  Eagle,  // Layers on the state, whose first attention also reads the normed embedding. The first state is fc(taps).
  Block,  // DFlash and DSpark: layers on a token and masks, with keys and values from state_norm(fc(taps)).
};

enum class TapNorm : uint8_t { None, Each, Joint };

/// A drafter with weights. All kinds but Model are heads, which read the model's hidden states.
struct DraftSpec {
  DraftKind kind = DraftKind::Model;
  ModelSpec model;  // Its own layers. Its vocabulary is that of the head that it samples from.

  std::vector<int> taps;  // The layers whose inputs it reads. One past the last stands for the final norm's output.
  TapNorm tap_norm = TapNorm::None;
  bool own_tokens = false;  // If not, it borrows the model's token table. Likewise its head.
  bool own_head = false;
  std::vector<int> token_ids;  // By row of its head, if that has only some tokens.

  bool norms_residual = false;  // Eagle's residual starts from the normed state.
  bool norms_state = false;     // The next draft's state is taken after the final norm.

  int block = 0;  // Rows.
  int mask_token = 0;
  bool anchor_drafts = false;       // A row drafts the token after it, and not its own.
  std::vector<bool> causal_layers;  // In the others, a row sees the whole block.
  int markov_rank = 0;              // Of a term that each draft adds to the next one's logits, unless it is 0.

  static void fields(auto visit) {
    visit("kind", &DraftSpec::kind);
    visit("model", &DraftSpec::model);
    visit("taps", &DraftSpec::taps);
    visit("tap_norm", &DraftSpec::tap_norm);
    visit("own_tokens", &DraftSpec::own_tokens);
    visit("own_head", &DraftSpec::own_head);
    visit("token_ids", &DraftSpec::token_ids);
    visit("norms_residual", &DraftSpec::norms_residual);
    visit("norms_state", &DraftSpec::norms_state);
    visit("block", &DraftSpec::block);
    visit("mask_token", &DraftSpec::mask_token);
    visit("anchor_drafts", &DraftSpec::anchor_drafts);
    visit("causal_layers", &DraftSpec::causal_layers);
    visit("markov_rank", &DraftSpec::markov_rank);
  }

  /// Throws unless it can draft for `target`.
  void validate(const ModelSpec& target) const;

  /// The rows of a block that run.
  int block_rows() const;
};

/// Where drafts come from, if from anywhere.
struct Speculation {
  bool lookup = false;  // From the sequence's own tokens.
  std::optional<DraftSpec> drafter;

  // For tests and benchmarks.
  int fixed_drafts = 0;  // The length of every draft. With 0, it adapts.
  bool reports_drafts = false;
  int reported_logits = 0;  // The largest of each draft's, on a lone rank.

  bool is_on() const { return lookup || drafter.has_value(); }

  /// The longest draft.
  int most_drafts(const ModelSpec& target) const;

  void validate(const ModelSpec& target) const;
};

}  // namespace shardwise
