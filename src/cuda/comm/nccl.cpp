#include "cuda/comm/nccl.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <future>
#include <utility>

namespace shardwise::cuda {
namespace {

// The parts of nccl.h that have been the same since NCCL 2.7. The toolkit does not bring that header.
struct UniqueId {
  std::array<char, 128> bytes;
};
constexpr int kByte = 0;
constexpr int kFloat = 7;
constexpr int kSum = 0;
constexpr int kInProgress = 7;

constexpr std::chrono::milliseconds kBetweenLooks{20};

// The library is never closed, and PyTorch's copy comes first.
void* open_library(const std::vector<std::string>& folders) {
  const std::string name = "libnccl.so.2";
  if (void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD)) return library;
  for (const std::string& folder : folders) {
    if (void* library = dlopen(str_cat(folder, "/", name).c_str(), RTLD_NOW)) return library;
  }
  if (void* library = dlopen(name.c_str(), RTLD_NOW)) return library;
  fail(ErrorKind::Device, "GPUs on several hosts, or with SHARDWISE_GPU_TRANSPORT=nccl, need ", name,
       "; install a CUDA build of PyTorch, which brings it, or add its folder to LD_LIBRARY_PATH");
}

/// Gives the process group a moment to learn which rank is behind one of NCCL's errors.
bool breaks_soon(const ProcessGroup& process_group) {
  for (int looks = 0; looks < 50 && !process_group.is_broken(); ++looks) std::this_thread::sleep_for(kBetweenLooks);
  return process_group.is_broken();
}

}  // namespace

struct Nccl::Api {
  template <class Function>
  Function* find(const char* name) const {
    void* symbol = dlsym(library, name);
    if (symbol == nullptr) fail(ErrorKind::Device, "this NCCL lacks ", name, "; install 2.7 or later");
    return reinterpret_cast<Function*>(symbol);
  }

  using Move = int(void* data, size_t count, int type, int peer, void* communicator, cudaStream_t);
  using Collect = int(const void* in, void* out, size_t count, int type, int how, void* communicator, cudaStream_t);

  void* library;
  const char* (*describe)(int) = find<const char*(int)>("ncclGetErrorString");
  int (*version)(int*) = find<int(int*)>("ncclGetVersion");
  int (*make_id)(UniqueId*) = find<int(UniqueId*)>("ncclGetUniqueId");
  int (*join)(void**, int, UniqueId, int) = find<int(void**, int, UniqueId, int)>("ncclCommInitRank");
  int (*abort)(void*) = find<int(void*)>("ncclCommAbort");
  int (*look)(void*, int*) = find<int(void*, int*)>("ncclCommGetAsyncError");
  int (*begin_group)() = find<int()>("ncclGroupStart");
  int (*end_group)() = find<int()>("ncclGroupEnd");
  Collect* all_reduce = find<Collect>("ncclAllReduce");
  Collect* broadcast = find<Collect>("ncclBroadcast");
  Move* send = find<Move>("ncclSend");
  Move* receive = find<Move>("ncclRecv");
};

Nccl::Nccl(std::shared_ptr<ProcessGroup> process_group, CudaBackend& backend, const std::vector<std::string>& folders,
           Seconds timeout)
    : process_group_(std::move(process_group)), backend_(backend) {
  start(folders, timeout);
  watchdog_ = std::jthread([this, timeout](const std::stop_token& stop) { watch(stop, timeout); });
}

// Aborting waits until the graphs that hold NCCL's operations are gone.
Nccl::~Nccl() {
  backend_.drop_graphs();
  watchdog_ = {};
  if (communicator_ != nullptr) api_->abort(communicator_);
}

// Joining cannot be interrupted, so it has a thread that is left behind if a rank never comes.
void Nccl::start(const std::vector<std::string>& folders, Seconds timeout) {
  UniqueId id{};
  process_group_->agree([&] {
    api_ = std::make_shared<Api>(Api{open_library(folders)});
    if (process_group_->rank() == 0) check(api_->make_id(&id), "start");
  });
  constexpr int kFirstWithGraphs = 21501;  // 2.15.1. Earlier support for graphs is not relied on.
  int version = 0;
  api_->version(&version);
  can_be_captured_ = process_group_->all_reduce_min(version) >= kFirstWithGraphs;
  std::packaged_task join([api = api_, id = process_group_->all_gather_values<UniqueId>({id}).front(),
                           ordinal = backend_.ordinal(), rank = process_group_->rank(), size = process_group_->size()] {
    cudaSetDevice(ordinal);
    void* communicator = nullptr;
    const int status = api->join(&communicator, size, id, rank);
    return std::pair(status, communicator);
  });
  auto joined = join.get_future();
  std::thread(std::move(join)).detach();
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (joined.wait_for(kBetweenLooks) != std::future_status::ready) {
    process_group_->check();
    if (std::chrono::steady_clock::now() < deadline) continue;
    fail(ErrorKind::Timeout, "NCCL did not connect the ranks within ", timeout.count(),
         " s; set NCCL_SOCKET_IFNAME to an interface that all hosts share");
  }
  const auto [status, communicator] = joined.get();
  check(status, "connect the ranks");
  communicator_ = communicator;
}

void Nccl::check(int status, const char* action) const {
  if (status == 0) return;
  if (breaks_soon(*process_group_)) process_group_->check();
  fail(ErrorKind::Device, "NCCL could not ", action, ": ", api_->describe(status), "; NCCL_DEBUG=WARN tells more");
}

void Nccl::report_timeout(Seconds timeout) const {
  const std::string event = str_cat(
      "waited ", timeout.count(), " s for NCCL, though all ranks are alive; check their GPUs, and NCCL_SOCKET_IFNAME");
  if (!process_group_->spans_hosts()) return process_group_->abort(event);
  process_group_->relay().report({ErrorKind::Timeout, str_cat("rank ", process_group_->model_rank(), " ", event), 0});
}

void Nccl::watch(const std::stop_token& stop, Seconds timeout) {
  allow_calls_during_captures(backend_.ordinal());
  std::mutex mutex;
  std::unique_lock asleep(mutex);
  std::condition_variable_any sleeper;
  auto moved = std::chrono::steady_clock::now();
  for (uint64_t seen = 0; !process_group_->is_broken();) {
    if (sleeper.wait_for(asleep, stop, 5 * kBetweenLooks, [&] { return stop.stop_requested(); })) return;
    const auto now = std::chrono::steady_clock::now();
    if (const uint64_t calls = calls_; std::exchange(seen, calls) != calls || !is_busy()) moved = now;
    if (now - moved > timeout && !breaks_soon(*process_group_)) report_timeout(timeout);
    int status = 0;
    api_->look(communicator_, &status);
    if (status == 0 || status == kInProgress || breaks_soon(*process_group_)) continue;
    process_group_->abort(str_cat("has lost an NCCL connection: ", api_->describe(status)));
  }
  // A call that does not return is waiting for the rank that is gone, and only aborting ends it.
  std::unique_lock in_use(in_use_, std::chrono::seconds(1));
  void* communicator = communicator_.exchange(nullptr);
  in_use = {};
  api_->abort(communicator);
}

void Nccl::run(FunctionRef<int(void*, cudaStream_t)> operation) {
  std::unique_lock lock(in_use_);
  void* communicator = communicator_;
  ++calls_;
  is_calling_ = true;
  int status = 0;
  Stream& stream = backend_.stream();
  if (communicator != nullptr)
    stream.call_library([&](cudaStream_t handle) { status = operation(communicator, handle); });
  is_calling_ = false;
  lock.unlock();
  if (communicator == nullptr) process_group_->check();
  check(status, "exchange data");
  if (!stream.is_capturing()) cuda::check(cudaEventRecord(done_.get(), stream.handle()), "mark an exchange");
}

void Nccl::replay(cudaGraphExec_t graph) {
  run([&](void*, cudaStream_t) {
    backend_.stream().replay(graph);
    return 0;
  });
}

void Nccl::sum(float* values, size_t count) {
  run([&](void* communicator, cudaStream_t stream) {
    return api_->all_reduce(values, values, count, kFloat, kSum, communicator, stream);
  });
}

void Nccl::broadcast(std::byte* data, size_t bytes) {
  run([&](void* communicator, cudaStream_t stream) {
    return api_->broadcast(data, data, bytes, kByte, 0, communicator, stream);
  });
}

void Nccl::transfer(std::span<const Message> sent, std::span<const Message> received) {
  const auto is_empty = [](const Message& message) { return message.bytes == 0; };
  if (std::ranges::all_of(sent, is_empty) && std::ranges::all_of(received, is_empty)) return;
  run([&](void* communicator, cudaStream_t stream) {
    int status = api_->begin_group();
    for (const auto& [messages, move] : {std::pair{sent, api_->send}, {received, api_->receive}}) {
      for (const Message& message : messages) {
        if (status == 0 && message.bytes > 0)
          status = move(message.data, message.bytes, kByte, message.rank, communicator, stream);
      }
    }
    const int ended = api_->end_group();
    return status != 0 ? status : ended;
  });
}

}  // namespace shardwise::cuda
