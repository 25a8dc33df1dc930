#include "dist/process_group.hpp"

#include <algorithm>
#include <exception>
#include <utility>

namespace shardwise {

/// A rank writes to two in turn. Nobody can be two barriers ahead of a reader, so one barrier an exchange is enough.
struct alignas(64) ProcessGroup::Mailbox {
  size_t length;
  char text[kMaxMessage];
};

ProcessGroup::ProcessGroup(int size, Seconds timeout)
    : size_(size), control_(Barrier::bytes_for(size) + 2 * sizeof(Mailbox) * size) {
  take_place(timeout);
}

ProcessGroup::ProcessGroup(int rank, int size, Seconds timeout, const SharedBlock::Handle& address)
    : rank_(rank), size_(size), control_(address) {
  if (rank < 1 || rank >= size || address.bytes != Barrier::bytes_for(size) + 2 * sizeof(Mailbox) * size) {
    fail(ErrorKind::Config, "rank ", rank, " of ", size, " does not belong to rank 0's group; give all the same tp");
  }
  take_place(timeout);
}

ProcessGroup::ProcessGroup(std::shared_ptr<Relay> relay, std::vector<int> hosts)
    : rank_(relay->rank()), size_(relay->size()), relay_(std::move(relay)), hosts_(std::move(hosts)) {}

ProcessGroup::~ProcessGroup() {
  if (spans_hosts()) close();
}

std::vector<int> ProcessGroup::ranks_here(int ranks) const {
  std::vector<int> here;
  for (int rank = 0; rank < ranks; ++rank) {
    if (!spans_hosts() || hosts_[rank] == host()) here.push_back(rank);
  }
  return here;
}

void ProcessGroup::take_place(Seconds timeout) {
  control_.claim(rank_);
  barrier_.emplace(size_, timeout, control_.data(),
                   [this](int other) { return other != rank_ && !control_.is_claimed_by_another(other); });
}

ProcessGroup::Mailbox& ProcessGroup::mailbox(int rank) const {
  return reinterpret_cast<Mailbox*>(control_.data() + Barrier::bytes_for(size_))[2 * rank + parity_];
}

void ProcessGroup::barrier() {
  if (barrier_) barrier_->arrive_and_wait(rank_);
  if (spans_hosts()) all_gather_across_hosts({});
}

std::vector<std::string> ProcessGroup::all_gather(std::string_view message) {
  if (is_alone()) return {std::string(message)};
  if (message.size() > kMaxMessage) {
    fail(ErrorKind::Input, "a message of ", message.size(), " bytes is too long for ranks to exchange");
  }
  if (spans_hosts()) return all_gather_across_hosts(message);
  parity_ = 1 - parity_;
  mailbox(rank_).length = message.copy(mailbox(rank_).text, kMaxMessage);
  barrier();
  std::vector<std::string> messages(size_);
  for (int rank = 0; rank < size_; ++rank) messages[rank].assign(mailbox(rank).text, mailbox(rank).length);
  return messages;
}

// A receiver must know how much is coming. So the first round has a fixed size, which most messages fit.
std::vector<std::string> ProcessGroup::all_gather_across_hosts(std::string_view message) {
  struct Start {
    uint32_t length = 0;
    char text[1020] = {};
  };
  Start start{static_cast<uint32_t>(message.size())};
  const std::string_view rest = message.substr(message.copy(start.text, sizeof(start.text)));
  std::vector<size_t> expected(size_, sizeof(Start));
  relay_->transfer(std::as_bytes(std::span(&start, 1)), Relay::kEveryone, expected);

  std::vector<std::string> messages(size_);
  for (int rank = 0; rank < size_; ++rank) {
    Start theirs = start;
    if (rank != rank_) std::memcpy(static_cast<void*>(&theirs), relay_->incoming(rank).data(), sizeof(theirs));
    messages[rank].assign(theirs.text, std::min<size_t>(theirs.length, sizeof(theirs.text)));
    expected[rank] = theirs.length - messages[rank].size();
  }
  if (std::ranges::max(expected) == 0) return messages;
  relay_->transfer(std::as_bytes(std::span(rest)), Relay::kEveryone, expected);
  for (int rank = 0; rank < size_; ++rank) {
    const char* more = rank == rank_ ? rest.data() : reinterpret_cast<const char*>(relay_->incoming(rank).data());
    messages[rank].append(more, expected[rank]);
  }
  return messages;
}

std::string ProcessGroup::broadcast(std::string_view message) {
  std::string heard;
  for (size_t sent = 0; sent == heard.size(); sent += kMaxMessage) {  // A short piece is the last.
    heard += all_gather(rank_ == 0 ? message.substr(sent, kMaxMessage) : "").front();
  }
  return heard;
}

void ProcessGroup::broadcast(int root, std::span<std::byte> bytes) {
  std::vector<size_t> expected(size_);
  expected[root] = bytes.size();
  if (rank_ == root) return relay_->transfer(bytes, Relay::kEveryone, expected);
  relay_->transfer({}, Relay::kNobody, expected);
  std::ranges::copy(relay_->incoming(root), bytes.begin());
}

void ProcessGroup::agree(FunctionRef<void()> action) {
  if (is_alone()) return action();
  std::string report;  // The kind, then the message.
  try {
    action();
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const Error*>(&error);
    const ErrorKind other = dynamic_cast<const std::bad_alloc*>(&error) ? ErrorKind::OutOfMemory : ErrorKind::State;
    report = static_cast<char>(ours != nullptr ? ours->kind() : other) + std::string(error.what());
  }
  // All must throw the same kind, since callers recover from some kinds and not from others.
  const std::vector<std::string> reports = all_gather(report.substr(0, kMaxMessage));
  for (int rank = 0; rank < size_; ++rank) {
    if (reports[rank].empty()) continue;
    const auto kind = static_cast<ErrorKind>(reports[rank].front());
    fail(kind, rank == rank_ ? "" : str_cat("on rank ", rank, ", "), reports[rank].substr(1));
  }
}

SharedBlock ProcessGroup::share(size_t bytes) {
  SharedBlock block;
  agree([&] {
    if (rank_ == 0) block = SharedBlock(bytes);
  });
  const SharedBlock::Handle handle = all_gather_values<SharedBlock::Handle>({block.handle()}).front();
  agree([&] {
    if (rank_ != 0) block = SharedBlock(handle);
  });
  return block;
}

bool ProcessGroup::is_broken() const {
  if (spans_hosts()) return relay_->failure().has_value();
  for (int other = 0; other < size_; ++other) {
    if (other != rank_ && !control_.is_claimed_by_another(other)) return true;
  }
  return barrier_ && barrier_->is_aborted();
}

void ProcessGroup::check() {
  if (is_broken()) barrier();
}

void ProcessGroup::abort(std::string_view event) noexcept {
  leave({ErrorKind::State, str_cat("rank ", rank_, " ", event)});
}

void ProcessGroup::close() noexcept { leave(closed_error(rank_)); }

void ProcessGroup::leave(const Error& reason) noexcept {
  if (barrier_) barrier_->abort(reason.kind(), reason.what());
  if (spans_hosts()) relay_->leave(reason);
}

}  // namespace shardwise
