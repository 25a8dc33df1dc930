#include "cuda/comm/gpu_stage_link.hpp"

#include <array>
#include <utility>

namespace shardwise::cuda {
namespace {

/// What has happened to a message.
enum Mark : uint8_t { Filled, Emptied };

constexpr size_t kMarkBytes = 128;  // A mailbox starts with a count of messages for each mark, in a line of its own.

struct StageGroup : Members {
  StageGroup(Members members, int each, Medium where)
      : Members(std::move(members)),
        ranks_each(each),
        medium(where),
        barrier(static_cast<int>(backends.size()), watchdog->timeout()),
        mailboxes(std::make_shared<std::vector<std::byte*>>(gpu_ids.size())),
        events(backends.size()) {}

  int ranks_each;
  Medium medium;
  Barrier barrier;  // Threads must record an event before another waits for it.
  Addresses mailboxes;
  std::vector<std::array<std::array<Event, kStageMessages>, 2>> events;  // By the rank that records, mark and place.
};

class GpuStageLink final : public StageLink {
 public:
  GpuStageLink(std::shared_ptr<StageGroup> group, int rank, CudaBackend& backend)
      : group_(std::move(group)),
        rank_(rank),
        backend_(backend),
        mailbox_(group_->medium, group_->mailboxes, rank, backend, *group_->process_group) {
    if (!are_threads()) return;
    for (auto& events : group_->events[rank]) std::ranges::generate(events, [] { return make_event(); });
  }

  ~GpuStageLink() override { group_->watchdog->drain(); }

  TransportInfo transport() const override { return transport_of(group_->medium); }

  void reserve(size_t bytes) override {
    place_bytes_ = round_up(bytes, kMarkBytes);
    sent_ = received_ = 0;
    mailbox_.allocate(previous() >= 0 ? 2 * kMarkBytes + kStageMessages * place_bytes_ : 0);
  }

  void connect() override { mailbox_.connect({next(), std::min<int>(next() + 1, std::ssize(group_->gpu_ids))}); }

  void shift(std::span<const std::byte> sent, std::span<std::byte> received) override {
    if (!sent.empty()) {
      if (sent_ >= kStageMessages) wait_for(Emptied, sent_ - kStageMessages, next());
      copy(sent.data(), place_of(sent_, next()), sent.size());
      mark(Filled, sent_++, next());
    }
    if (are_threads()) group_->barrier.arrive_and_wait(rank_);
    if (received.empty()) return;
    wait_for(Filled, received_, previous());
    copy(place_of(received_, rank_), received.data(), received.size());
    mark(Emptied, received_++, previous());
  }

  void check() const override { group_->watchdog->check(); }

  void abort() noexcept override {
    group_->watchdog->abort_waits();
    group_->barrier.abort();
  }

 private:
  bool are_threads() const { return group_->process_group->is_alone(); }
  int next() const { return rank_ + group_->ranks_each; }
  int previous() const { return rank_ - group_->ranks_each; }

  std::byte* place_of(uint64_t message, int receiver) const {
    return mailbox_.of(receiver) + 2 * kMarkBytes + message % kStageMessages * place_bytes_;
  }

  uint64_t* count_of(Mark mark, int other) const {
    return reinterpret_cast<uint64_t*>(mailbox_.of(std::max(rank_, other)) + mark * kMarkBytes);
  }

  void copy(const std::byte* from, std::byte* to, size_t bytes) {
    cuda::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, backend_.stream().handle()), "copy between stages");
    backend_.stream().fence();
  }

  void mark(Mark mark, uint64_t message, int other) {
    if (!are_threads()) return signal_count(backend_.stream(), count_of(mark, other), message + 1);
    cuda::check(
        cudaEventRecord(group_->events[rank_][mark][message % kStageMessages].get(), backend_.stream().handle()),
        "signal another stage");
  }

  void wait_for(Mark mark, uint64_t message, int other) {
    if (!are_threads())
      return wait_for_count(backend_.stream(), count_of(mark, other), message + 1, other,
                            group_->watchdog->limits(rank_));
    cuda::check(
        cudaStreamWaitEvent(backend_.stream().handle(), group_->events[other][mark][message % kStageMessages].get()),
        "wait for another stage");
  }

  std::shared_ptr<StageGroup> group_;
  int rank_;
  CudaBackend& backend_;
  SymmetricBuffer mailbox_;
  size_t place_bytes_ = 0;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
};

}  // namespace

std::vector<std::unique_ptr<StageLink>> make_stage_links(const Members& members, int ranks_each, Medium medium) {
  std::vector<std::unique_ptr<StageLink>> links;
  members.process_group->agree([&] {
    const auto group = std::make_shared<StageGroup>(members, ranks_each, medium);
    for (CudaBackend* backend : members.backends) {
      backend->activate();
      links.push_back(std::make_unique<GpuStageLink>(
          group, members.process_group->rank() + static_cast<int>(links.size()), *backend));
    }
  });
  return links;
}

}  // namespace shardwise::cuda
