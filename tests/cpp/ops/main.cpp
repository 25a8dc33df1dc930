// Registers each test once for every target. A target is a suite, so its devices are opened once.

#include <algorithm>
#include <memory>

#include "core/host.hpp"
#include "cpu/kernels.hpp"
#include "cuda/open.hpp"
#include "harness.hpp"

namespace shardwise::op_tests {
namespace {

constexpr DType kDTypes[] = {DType::Float32, DType::Float16, DType::BFloat16};

std::vector<ListedTest>& listed_tests() {
  static std::vector<ListedTest> tests;
  return tests;
}

class TargetTest : public testing::Test {
 public:
  TargetTest(Target target, const ListedTest& test) : target_(std::move(target)), test_(test) {}

  static void TearDownTestSuite() { ranks_.reset(); }  // NOLINT(readability-identifier-naming)

  void TestBody() override {
    if (test_.on_processes != nullptr) return test_.on_processes(target_);
    if (!ranks_) ranks_ = std::make_unique<Ranks>(target_);
    if (test_.on_ranks != nullptr) return test_.on_ranks(*ranks_);
    const Device::Scope scope((*ranks_)[0]);
    test_.on_device((*ranks_)[0]);
  }

 private:
  static inline std::unique_ptr<Ranks> ranks_;
  Target target_;
  ListedTest test_;
};

void register_suite(const Target& target, bool collectives) {
  std::string suite = str_cat(target.on_gpu ? "gpu_" : "cpu_", target.kernels, "_", name_of(target.dtype));
  if (collectives) suite += str_cat("_tp", target.ranks, target.through_host ? "_host" : "");
  if (!collectives && target.reproducible) suite += "_reproducible";
  for (const ListedTest& test : listed_tests()) {
    if ((test.on_ranks != nullptr) != collectives || test.on_processes != nullptr) continue;
    if (test.suits != nullptr && !test.suits(target)) continue;
    testing::RegisterTest(suite.c_str(), test.name, nullptr, nullptr, test.file, test.line,
                          [=] { return new TargetTest(target, test); });
  }
}

void register_operations(bool on_gpu, const std::string& kernels) {
  for (const DType dtype : kDTypes) {
    for (const bool reproducible : {false, true})
      register_suite({.on_gpu = on_gpu, .kernels = kernels, .dtype = dtype, .reproducible = reproducible}, false);
  }
}

/// With `reproducible`, a GPU captures steps of any type and size.
void register_collectives(Target target) {
  target.reproducible = true;
  for (const int ranks : {1, 2, 3, 4, 5, 8}) {
    target.ranks = ranks;
    register_suite(target, true);
  }
}

void register_processes(const Target& target) {
  for (const ListedTest& test : listed_tests()) {
    if (test.on_processes == nullptr) continue;
    testing::RegisterTest(target.through_host ? "gpu_processes_host" : "gpu_processes", test.name, nullptr, nullptr,
                          test.file, test.line, [=] { return new TargetTest(target, test); });
  }
}

void register_gpu() {
  std::string kernels;
  const int card = cuda::describe_gpu(0).capability;
  for (const int generation : {60, 70, 80, 89, 90}) {
    if (generation <= card) register_operations(true, kernels = str_cat("sm_", generation));
  }
  for (const DType dtype : kDTypes) {
    for (const bool through_host : {false, true})
      register_collectives({.on_gpu = true, .kernels = kernels, .dtype = dtype, .through_host = through_host});
  }
  for (const bool through_host : {false, true})
    register_processes({.on_gpu = true, .kernels = kernels, .reproducible = true, .through_host = through_host});
}

/// Whether MAY_LACK has this word.
bool may_lack(const std::string& need) {
  std::string words = " " + environment("MAY_LACK").value_or("") + " ";
  std::ranges::replace(words, ',', ' ');
  return words.find(" " + need + " ") != std::string::npos;
}

TEST(Machine, HasAGpuUnlessItMayLackOne) {
  const cuda::GpuCensus census = cuda::count_gpus();
  EXPECT_TRUE(census.count > 0 || may_lack("gpu"))
      << "the GPU tests cannot run: " << census.problem << "; set MAY_LACK=gpu to leave them out";
}

void register_all() {
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
    register_operations(false, kernels->name);
    register_collectives({.kernels = kernels->name});
  }
  if (cuda::count_gpus().count > 0) register_gpu();
}

}  // namespace

bool list_test(const ListedTest& test) {
  listed_tests().push_back(test);
  return true;
}

}  // namespace shardwise::op_tests

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): an error here should end the run.
  testing::InitGoogleTest(&argc, argv);
  shardwise::op_tests::register_all();
  return RUN_ALL_TESTS();
}
