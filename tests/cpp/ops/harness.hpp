#pragma once

// Runs a test on every device that the machine has, through the Backend and Collective interfaces alone.

#include <gtest/gtest.h>

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "backend/collective_plan.hpp"
#include "backend/device.hpp"
#include "bounded.hpp"
#include "core/errors.hpp"
#include "core/thread_pool.hpp"
#include "cuda/comm/layout.hpp"
#include "dist/process_group.hpp"

namespace shardwise::op_tests {

/// What a suite runs on.
struct Target {
  bool on_gpu = false;
  std::string kernels;  // For SHARDWISE_CPU_KERNELS or SHARDWISE_GPU_KERNELS.
  DType dtype = DType::Float32;
  bool reproducible = false;
  int ranks = 1;  // Of a stage.
  int stages = 1;
  bool through_host = false;  // SHARDWISE_GPU_TRANSPORT=host

  cuda::Medium medium() const { return through_host ? cuda::Medium::HostMemory : cuda::Medium::PeerMemory; }
};

// Test data.

/// A number below `count` that depends on nothing but its arguments.
inline int pick(int count, int seed, int row, int column) {
  return static_cast<int>(derive_key(derive_key(seed, row), column) % count);
}

float round_to(DType dtype, double value);

/// Values of `dtype` from -1 to 1 that use all of its bits. Each row is padded with zeros to a multiple of kTile.
Values random_values(DType dtype, int seed, int rows, int width);

/// Row r of the result is row r modulo the count of `values`.
Values repeated(const Values& values, int rows);

/// Fails the test, and names the first cell that is out of bounds. An expected NaN must be NaN.
void expect_close(const std::string& what, const Values& found, FunctionRef<Bounded(int row, int column)> expected);
void expect_close(const std::string& what, const Values& found, const Expected& expected);
void expect_equal(const std::string& what, const Values& found, const Values& expected);

/// One sequence's share of a step.
struct Run {
  Range positions;
  int key_limit = kNoKeyLimit;
  std::vector<int32_t> pages = {0};
  bool has_drafts = false;  // Such runs come first.
};

/// A step that is never captured in a graph, so that its operations are those just issued.
Batch make_batch(const std::vector<Run>& runs);

/// A step of sequences with one row each, which a GPU captures by its second run.
Batch make_decode_batch(int rows);

/// One row for each output, which is the output's own.
Batch make_sampling_batch(std::vector<Output> outputs);

/// One rank, and memory for its tests.
///
/// Rows lie between `margin` columns on each side and a row below. Those hold NaN, which spoils the result of a kernel
/// that reads them, and read() fails if a kernel has written them.
class Device {
 public:
  Device(Target target, RankDevice rank);

  const Target& target() const { return target_; }
  Backend& backend() const { return *rank_.backend; }
  Collective& collective() const { return *rank_.collective; }
  StageLink& stage_link() const { return *rank_.stage_link; }
  DType activations() const { return backend().traits().activations; }

  std::byte* allocate(size_t bytes);

  /// Gives back what was allocated during its life.
  class Scope {
   public:
    explicit Scope(Device& device) : device_(device), used_(device.used_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { device_.used_ = used_; }

   private:
    Device& device_;
    size_t used_;
  };

  /// Rows of NaN, so that a kernel which writes nothing fails.
  Rows output(DType dtype, int rows, int width, int margin = kTile);
  void fill_with_nan(Rows rows);

  Rows input(DType dtype, const Values& values, int margin = kTile);

  /// Null if there are no values.
  Vector vector(const Values& values) { return values.rows > 0 ? input(activations(), values, 0).data : nullptr; }

  /// `rows` must be all that output() or input() gave.
  Values read(Rows rows);

  template <class T>
  T* array(const std::vector<T>& values) {
    std::byte* data = allocate(sizeof(T) * round_up<size_t>(values.size(), 4));
    backend().upload(std::as_bytes(std::span(values)), data);
    return reinterpret_cast<T*>(data);
  }

  template <class T>
  std::vector<T> read(const T* data, int count) {
    std::vector<T> values(count);
    backend().activate();
    backend().download(reinterpret_cast<const std::byte*>(data), std::as_writable_bytes(std::span(values)));
    return values;
  }

  StepResult run(const Batch& batch, FunctionRef<void(const Step&)> forward, std::span<std::byte* const> pages = {});

 private:
  /// The rows with their margins, in `staging_`.
  Rows stage(Rows rows);
  void upload(Rows staged, Rows to);

  Target target_;
  RankDevice rank_;
  size_t capacity_;
  Buffer arena_;  // One allocation, since those of a GPU are slow and wait for its other ranks.
  size_t used_ = 0;
  std::vector<std::byte> staging_;
};

/// A target's ranks, as threads, or this process's one. Rank r takes GPU r modulo their count.
class Ranks {
 public:
  explicit Ranks(const Target& target,
                 const std::shared_ptr<ProcessGroup>& processes = std::make_shared<ProcessGroup>());

  const CollectivePlan& plan() const { return plan_; }
  int size() const { return static_cast<int>(devices_.size()); }
  Device& operator[](int rank) { return devices_[rank]; }

  /// Gives back the memory of all ranks.
  std::deque<Device::Scope> scopes() { return {devices_.begin(), devices_.end()}; }

  /// Sizes the collectives, and drops the graphs of earlier steps.
  void reserve(int rows, int hidden, int terms = 1);

  void on_all(FunctionRef<void(int rank)> job) { threads_.run(job); }

  /// Runs one step on all ranks at once.
  void run(const Batch& batch, FunctionRef<void(int rank, const Step&)> forward);

 private:
  CollectivePlan plan_;
  std::vector<Device> devices_;
  ThreadPool threads_;
};

struct ListedTest {
  const char* name;
  const char* file;
  int line;
  void (*on_device)(Device&) = nullptr;
  void (*on_ranks)(Ranks&) = nullptr;
  bool (*suits)(const Target&) = nullptr;  // If not every target.
  void (*on_processes)(const Target&) = nullptr;
};

/// Adds a test to those that main() registers for each target.
bool list_test(const ListedTest& test);

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name being declared.
#define OP_TEST(name)                                                             \
  void name(Device& device);                                                      \
  const bool name##_is_listed = list_test({#name, __FILE__, __LINE__, name, {}}); \
  void name(Device& device)

#define COLLECTIVE_TEST(name)                                                     \
  void name(Ranks& ranks);                                                        \
  const bool name##_is_listed = list_test({#name, __FILE__, __LINE__, {}, name}); \
  void name(Ranks& ranks)

/// For the targets of which `condition` holds, as an expression in `target`.
#define COLLECTIVE_TEST_IF(name, condition)                                                             \
  void name(Ranks& ranks);                                                                              \
  const bool name##_is_listed =                                                                         \
      list_test({#name, __FILE__, __LINE__, {}, name, [](const Target& target) { return condition; }}); \
  void name(Ranks& ranks)

/// It opens its own ranks, for a float32 target through each medium.
#define GPU_PROCESSES_TEST(name)                                                          \
  void name(const Target& target);                                                        \
  const bool name##_is_listed = list_test({#name, __FILE__, __LINE__, {}, {}, {}, name}); \
  void name(const Target& target)
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace shardwise::op_tests
