#include "runtime/calls.hpp"

#include <algorithm>
#include <cstring>

namespace shardwise {
namespace {

constexpr size_t kMaxEntries = 512;  // Of each list in one meeting. The rest wait for the next.

std::string encode(const Proposal& proposal) {
  std::vector<uint64_t> words{std::min(proposal.calls.size(), kMaxEntries)};
  for (const auto* list : {&proposal.calls, &proposal.cancelled}) {
    words.insert(words.end(), list->begin(), list->begin() + std::min(list->size(), kMaxEntries));
  }
  return {reinterpret_cast<const char*>(words.data()), sizeof(uint64_t) * words.size()};
}

Proposal decode(const std::string& message) {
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

Decision decide(Team& team, Proposal mine) {
  if (team.is_alone()) return {std::vector<int>(mine.calls.size()), std::move(mine.cancelled)};
  const std::vector<std::string> messages = team.exchange(encode(mine));
  const Proposal first = decode(messages.front());
  Decision decision{std::vector<int>(first.calls.size()), first.cancelled};
  for (int rank = 1; rank < team.size(); ++rank) {
    const Proposal other = decode(messages[rank]);
    decision.dissenters.resize(std::min(decision.dissenters.size(), other.calls.size()));
    for (size_t call = 0; call < decision.dissenters.size(); ++call) {
      if (other.calls[call] != first.calls[call]) decision.dissenters[call] = rank;
    }
    std::erase_if(decision.cancelled, [&](uint64_t id) { return !std::ranges::binary_search(other.cancelled, id); });
  }
  return decision;
}

}  // namespace shardwise
