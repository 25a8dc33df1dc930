#include "dist/process_group.hpp"

#include <algorithm>
#include <exception>
#include <utility>

namespace shardwise {
namespace {

// A broadcast goes in pieces that fit a core's cache. The root writes one while the others read the one before.
constexpr size_t kPieceBytes = 256 << 10;

}  // namespace

/// A rank writes to two in turn. Nobody can be two barriers ahead of a reader, so one barrier an exchange is enough.
struct alignas(64) ProcessGroup::Mailbox {
  size_t length;
  char text[kMaxMessage];
};

// The barrier, two mailboxes for each rank, and two pieces of a broadcast.
size_t ProcessGroup::control_bytes(int size) {
  return Barrier::bytes_for(size) + 2 * sizeof(Mailbox) * size + 2 * kPieceBytes;
}

ProcessGroup::ProcessGroup(int size, Seconds timeout) : size_(size), control_(control_bytes(size)) {
  take_place(timeout);
}

ProcessGroup::ProcessGroup(int rank, int size, Seconds timeout, const SharedBlock::Handle& address)
    : rank_(rank), size_(size), control_(address) {
  if (rank < 1 || rank >= size || address.bytes != control_bytes(size)) {
    fail(ErrorKind::Config, "rank ", rank, " of ", size,
         " does not belong to rank 0's group; give all the same tp and pp");
  }
  take_place(timeout);
}

ProcessGroup::ProcessGroup(std::shared_ptr<Relay> relay, std::vector<int> hosts)
    : rank_(relay->rank()), size_(relay->size()), relay_(std::move(relay)), round_(size_), hosts_(std::move(hosts)) {}

ProcessGroup::~ProcessGroup() {
  if (spans_hosts() && parent_ == nullptr) close();
}

std::shared_ptr<ProcessGroup> ProcessGroup::split(int groups) {
  if (groups < 1 || (!is_alone() && size_ % groups != 0)) {
    fail(ErrorKind::Config, size_, " processes cannot form ", groups, " pipeline stages; use a pp that divides ",
         size_);
  }
  if (groups == 1 || is_alone()) return shared_from_this();
  auto stage = std::make_shared<ProcessGroup>();
  stage->parent_ = shared_from_this();
  stage->size_ = size_ / groups;
  stage->rank_ = rank_ % stage->size_;
  const int first = rank_ - stage->rank_;
  stage->first_rank_ = first_rank_ + first;
  if (!hosts_.empty()) stage->hosts_.assign(hosts_.begin() + first, hosts_.begin() + first + stage->size_);
  if (std::ranges::any_of(stage->hosts_, [&](int other) { return other != host(); })) {
    stage->relay_ = relay_;
    stage->round_ = Round(stage->size_);
  }
  if (!stage->is_alone()) share_memory_within(*stage);
  const std::scoped_lock lock(stages_mutex_);
  stages_.push_back(stage);
  return stage;
}

// The exchanges are this group's, so stages that span hosts take part too.
void ProcessGroup::share_memory_within(ProcessGroup& stage) {
  agree([&] {
    if (!stage.spans_hosts() && stage.rank_ == 0) stage.control_ = SharedBlock(control_bytes(stage.size_));
  });
  const SharedBlock::Handle address = all_gather_values<SharedBlock::Handle>({stage.address()})[rank_ - stage.rank_];
  agree([&] {
    if (stage.spans_hosts()) return;
    if (stage.rank_ != 0) stage.control_ = SharedBlock(address);
    stage.take_place(timeout());
  });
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
  Barrier::Watch watch{
      .has_ended = [this](int other) { return other != rank_ && !control_.is_claimed_by_another(other); }};
  if (parent_ != nullptr) watch.outer_failure = [this] { return parent_->failure_of_stage(); };
  barrier_.emplace(size_, timeout, first_rank_, control_.data(), std::move(watch));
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

std::span<std::byte> ProcessGroup::start_round(size_t bytes) {
  round_.clear();
  if (round_.memory.bytes().size() < bytes) round_.memory = RelayMemory(bytes);
  return round_.memory.bytes().first(bytes);
}

// A receiver must know how much is coming. So the first round has a fixed size, which most messages fit.
std::vector<std::string> ProcessGroup::all_gather_across_hosts(std::string_view message) {
  constexpr size_t kStartBytes = 1024;
  constexpr size_t kLengthBytes = sizeof(uint32_t);
  constexpr size_t kSlotBytes = kLengthBytes + kMaxMessage;
  const std::span<std::byte> memory = start_round(kSlotBytes * size_);
  const auto slot = [&](int rank) { return memory.subspan(kSlotBytes * rank, kSlotBytes); };
  const auto text = [&](int rank) { return reinterpret_cast<char*>(&slot(rank)[kLengthBytes]); };
  const auto length = [&](int rank) -> uint32_t& { return *reinterpret_cast<uint32_t*>(slot(rank).data()); };
  const auto exchange = [&](auto part_of) {
    for (int rank = 0; rank < size_; ++rank) {
      round_.to[rank] = part_of(rank_);
      round_.from[rank] = part_of(rank);
    }
    transfer(round_);
  };
  std::ranges::fill(slot(rank_).first(kStartBytes), std::byte{0});
  length(rank_) = static_cast<uint32_t>(message.copy(text(rank_), kMaxMessage));
  exchange([&](int rank) { return slot(rank).first(kStartBytes); });
  exchange([&](int rank) {
    return slot(rank).first(std::clamp(kLengthBytes + length(rank), kStartBytes, kSlotBytes)).subspan(kStartBytes);
  });

  std::vector<std::string> messages(size_);
  for (int rank = 0; rank < size_; ++rank)
    messages[rank].assign(text(rank), std::min<size_t>(length(rank), kMaxMessage));
  return messages;
}

std::string ProcessGroup::broadcast(std::string_view message, int root) {
  std::string heard;
  for (size_t sent = 0; sent == heard.size(); sent += kMaxMessage) {  // A short piece is the last.
    heard += all_gather(rank_ == root ? message.substr(sent, kMaxMessage) : "")[root];
  }
  return heard;
}

void ProcessGroup::broadcast(int root, std::span<std::byte> bytes) {
  if (is_alone()) return;
  if (spans_hosts()) return broadcast_across_hosts(root, bytes);
  std::byte* pieces = control_.data() + control_bytes(size_) - 2 * kPieceBytes;
  for (size_t done = 0; done < bytes.size(); done += kPieceBytes) {
    const size_t count = std::min(kPieceBytes, bytes.size() - done);
    parity_ = 1 - parity_;
    std::byte* piece = pieces + parity_ * kPieceBytes;
    if (rank_ == root) std::memcpy(piece, &bytes[done], count);
    barrier();
    if (rank_ != root) std::memcpy(&bytes[done], piece, count);
  }
}

void ProcessGroup::broadcast_across_hosts(int root, std::span<std::byte> bytes) {
  constexpr size_t kRoundBytes = 8 << 20;  // Bounds the memory that the group keeps.
  for (size_t done = 0; done < bytes.size(); done += kRoundBytes) {
    const std::span<std::byte> piece = start_round(std::min(kRoundBytes, bytes.size() - done));
    if (rank_ == root) {
      std::memcpy(piece.data(), &bytes[done], piece.size());
      std::ranges::fill(round_.to, piece);
    }
    round_.from[root] = piece;
    transfer(round_);
    if (rank_ != root) std::memcpy(&bytes[done], piece.data(), piece.size());
  }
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
    fail(kind, rank == rank_ ? "" : str_cat("on rank ", first_rank_ + rank, ", "), reports[rank].substr(1));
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

std::optional<Error> ProcessGroup::failure() const {
  if (auto own = barrier_ ? barrier_->failure() : std::nullopt) return own;
  if (parent_ != nullptr) return parent_->failure();
  if (spans_hosts()) {
    const auto found = relay_->failure();
    return found ? std::optional(Error(found->kind, found->reason)) : std::nullopt;
  }
  for (int other = 0; other < size_; ++other) {
    if (other == rank_ || control_.is_claimed_by_another(other)) continue;
    return barrier_->failure().value_or(ended_error(other));  // It may have given its reason a moment ago.
  }
  return std::nullopt;
}

std::optional<Error> ProcessGroup::failure_of_stage() const {
  if (spans_hosts() && !relay_->failure_of_stage()) return std::nullopt;
  return failure();
}

bool ProcessGroup::is_broken() const { return failure().has_value(); }

void ProcessGroup::check() {
  const std::optional<Error> found = failure();
  if (!found) return;
  if (barrier_) barrier_->abort(found->kind(), found->what());
  fail(found->kind(), found->what());
}

void ProcessGroup::abort(std::string_view event) noexcept {
  leave({ErrorKind::State, str_cat("rank ", model_rank(), " ", event)});
}

void ProcessGroup::close() noexcept { leave(closed_error(model_rank())); }

void ProcessGroup::leave(const Error& reason) noexcept {
  if (parent_ != nullptr) return parent_->leave(reason);
  if (barrier_) barrier_->abort(reason.kind(), reason.what());
  if (spans_hosts()) relay_->leave(reason);
  const Error first = failure().value_or(reason);
  const std::scoped_lock lock(stages_mutex_);
  for (const std::weak_ptr<ProcessGroup>& weak : stages_) {
    if (const auto stage = weak.lock(); stage && stage->barrier_) stage->barrier_->abort(first.kind(), first.what());
  }
}

}  // namespace shardwise
