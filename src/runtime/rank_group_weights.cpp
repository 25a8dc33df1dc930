// What a RankGroup does to its weights after loading: updates, sleep and waking.

#include <algorithm>

#include "core/errors.hpp"
#include "core/host.hpp"
#include "runtime/preflight.hpp"
#include "runtime/rank_group.hpp"

namespace shardwise {
namespace {

/// Whether these tensors are all that a weight is made from. A constant is made from none.
bool is_made_from(const DeclaredWeight& weight, const auto& tensors) {
  const Assembly& assembly = weight.assembly;
  return !assembly.pieces.empty() && std::ranges::all_of(assembly.pieces, [&](const Piece& piece) {
    return tensors.contains(assembly.tensor(piece));
  });
}

}  // namespace

// An update brings no adapters, so sleep must never drop theirs.
const CanonicalTensors& RankGroup::own_tensors() {
  if (own_tensors_.empty()) {
    own_tensors_ = canonical_tensors(spec_);
    std::erase_if(own_tensors_, [](const auto& entry) { return entry.first.starts_with(kAdapterPrefix); });
  }
  return own_tensors_;
}

void RankGroup::require_weights() const {
  if (!missing_.empty()) {
    fail(ErrorKind::State, "the model lacks ", *missing_.begin(),
         missing_.size() > 1 ? str_cat(" and ", missing_.size() - 1, " more tensors") : "",
         ", since sleep(keep_weights=False) dropped them or an update failed; pass them to update_weights");
  }
  if (is_asleep_) fail(ErrorKind::State, "the model is asleep; call wake() first");
}

void RankGroup::update(const SourceTensors& sources, FunctionRef<void()> before_writing) {
  CanonicalTensors given;
  SourceTensors prepared;
  process_group().agree([&] {
    given = updated_tensors(spec_, own_tensors(), sources);
    prepared = prepare_update(spec_, given, sources);
  });
  require_same_update(process_group(), given, prepared);
  wake_without([&](const DeclaredWeight& weight) { return is_made_from(weight, prepared); });

  for (const auto& [name, tensor] : given) missing_.insert(name);
  before_writing();
  process_group().agree([&] { on_every_rank([&](Rank& rank) { rank.weights().update(prepared); }); });
  for (const auto& [name, tensor] : given) missing_.erase(name);
}

void RankGroup::sleep(bool keeps_weights, FunctionRef<void()> before_freeing) {
  const CanonicalTensors& own = own_tensors();
  const auto is_dropped = [&](const DeclaredWeight& weight) { return !keeps_weights && is_made_from(weight, own); };
  const auto moves = [&](const Rank& rank) { return !keeps_weights || !rank.backend().traits().uses_host_memory; };
  std::vector<RankWeights::Parked> copies(plan_.ranks());
  process_group().agree([&] {
    size_t bytes = 0;
    for (Rank& rank : ranks_) bytes += moves(rank) ? rank.weights().bytes_to_park(is_dropped) : 0;
    if (!Host().has_room_for(bytes)) {
      fail(ErrorKind::OutOfMemory, "the host has no room for ", format_bytes(bytes),
           " of weights; free some memory, or use sleep(keep_weights=False) and then update_weights");
    }
    on_every_rank([&](Rank& rank) {
      if (moves(rank)) copies[rank.number()] = rank.weights().copy_to_host(is_dropped);
    });
  });

  before_freeing();
  is_asleep_ = true;
  reserved_ = {};
  for (const auto& [name, tensor] : own) {
    if (!keeps_weights) missing_.insert(name);
  }
  process_group().agree([&] {
    on_every_rank([&](Rank& rank) {
      if (moves(rank)) rank.weights().park(std::move(copies[rank.number()]), is_dropped);
      rank.free_working_memory();
    });
  });
}

void RankGroup::wake() {
  wake_without([](const DeclaredWeight&) { return false; });
}

// The host's copies go only once every rank has its weights back.
void RankGroup::wake_without(RankWeights::Choice overwritten) {
  if (!is_asleep_) return;
  try {
    process_group().agree([&] { on_every_rank([&](Rank& rank) { rank.restore_weights(overwritten); }); });
  } catch (const std::exception&) {
    on_every_rank([](Rank& rank) { rank.weights().undo_restore(); });
    throw;
  }
  on_every_rank([](Rank& rank) { rank.weights().drop_parked(); });
  is_asleep_ = false;
}

}  // namespace shardwise
