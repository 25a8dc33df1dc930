#include "runtime/calls.hpp"

#include <algorithm>
#include <cstring>

#include "runtime/wire.hpp"

namespace shardwise {
namespace {

constexpr size_t kMaxEntries = 512;  // Of each list in one all-gather. The rest wait for the next.

std::string encode_proposal(const Proposal& proposal) {
  if (proposal.follows) return {};
  std::vector<uint64_t> words{std::min(proposal.calls.size(), kMaxEntries)};
  for (const auto* list : {&proposal.calls, &proposal.cancelled}) {
    words.insert(words.end(), list->begin(), list->begin() + std::min(list->size(), kMaxEntries));
  }
  return {reinterpret_cast<const char*>(words.data()), sizeof(uint64_t) * words.size()};
}

Proposal decode_proposal(const std::string& message) {
  std::vector<uint64_t> words(message.size() / sizeof(uint64_t));
  std::memcpy(words.data(), message.data(), message.size());
  const auto boundary = words.begin() + 1 + words.front();
  return {{words.begin() + 1, boundary}, {boundary, words.end()}};
}

}  // namespace

void Call::fail(const std::exception_ptr& error) {
  for (const auto& request : requests) request->fail(error);
  task_done.set_exception(error);
}

Decision decide(ProcessGroup& process_group, Proposal mine) {
  if (process_group.is_alone()) return {std::vector<int>(mine.calls.size()), std::move(mine.cancelled)};
  const std::vector<std::string> messages = process_group.all_gather(encode_proposal(mine));
  const Proposal first = decode_proposal(messages.front());
  Decision decision{std::vector<int>(first.calls.size()), first.cancelled};
  for (int rank = 1; rank < process_group.size(); ++rank) {
    if (messages[rank].empty()) continue;
    const Proposal other = decode_proposal(messages[rank]);
    decision.dissenters.resize(std::min(decision.dissenters.size(), other.calls.size()));
    for (size_t call = 0; call < decision.dissenters.size(); ++call) {
      if (other.calls[call] != first.calls[call]) decision.dissenters[call] = rank;
    }
    std::erase_if(decision.cancelled, [&](uint64_t id) { return !std::ranges::binary_search(other.cancelled, id); });
  }
  return decision;
}

void share_seeds(ProcessGroup& process_group, const Call& call) {
  const auto samples = [](const auto& request) { return request->spec().sampling.temperature > 0; };
  if (process_group.is_alone() || std::ranges::none_of(call.requests, samples)) return;
  WireWriter mine;
  for (const auto& request : call.requests) mine(request->seed());
  const std::string seeds = process_group.broadcast(mine.text);
  WireReader wire(seeds);
  for (const auto& request : call.requests) request->set_seed(wire.next<uint64_t>());
}

std::string CallCodec::encode(std::span<const Call* const> calls, bool to_later_stages) {
  WireWriter wire;
  wire(calls.size());
  for (const Call* call : calls) {
    wire(call->requests.size());
    for (const auto& request : call->requests) {
      const RequestSpec& spec = request->spec();
      RequestSpec::visit_fields(spec, wire);
      for (const PlacedImage& placed : spec.images) wire(to_later_stages ? placed.image.features : nullptr);
      const bool has_new_table = spec.token_bytes != nullptr && spec.token_bytes != token_bytes_;
      wire(spec.notifier != nullptr, has_new_table);
      if (!has_new_table) continue;
      token_bytes_ = spec.token_bytes;
      wire(token_bytes_->bytes);
    }
  }
  return std::move(wire.text);
}

std::deque<Call> CallCodec::decode(const std::string& message, const ModelSpec& model) {
  WireReader wire(message);
  std::deque<Call> calls(wire.next<size_t>());
  for (Call& call : calls) {
    call.requests.resize(wire.next<size_t>());
    for (auto& request : call.requests) {
      RequestSpec spec;
      RequestSpec::visit_fields(spec, wire);
      for (PlacedImage& placed : spec.images) wire(placed.image.features);
      if (wire.next<bool>()) spec.notifier = notifier_ = notifier_ ? notifier_ : std::make_shared<Notifier>();
      if (wire.next<bool>())
        token_bytes_ = std::make_shared<TokenBytes>(TokenBytes{wire.next<std::vector<std::string>>()});
      spec.token_bytes = token_bytes_;
      request = std::make_shared<Request>(std::move(spec), model);
    }
  }
  return calls;
}

}  // namespace shardwise
