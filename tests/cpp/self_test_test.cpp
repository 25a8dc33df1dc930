#include "runtime/self_test.hpp"

#include "cpu/backend.hpp"
#include "support.hpp"

namespace shardwise {
namespace {

/// One kind of its kernels does nothing, as if it had been compiled away.
class HollowBackend final : public cpu::CpuBackend {
 public:
  explicit HollowBackend(std::string hollow) : CpuBackend(1), hollow_(std::move(hollow)) {}

  void linear(Rows in, const Linear& layer, Rows out) override {
    if (hollow_ != "matrix product" || in.count <= 16) CpuBackend::linear(in, layer, out);
  }
  void normalize(const ResidualUpdate& update) override {
    if (hollow_ != "norm") CpuBackend::normalize(update);
  }
  void attention(const Step& step, const Attention& layer, Rows qkv, Rows out) override {
    if (hollow_ != "attention" || step.decode_rows == 0) CpuBackend::attention(step, layer, qkv, out);
  }
  void sample(const Step& step, Rows logits) override {
    CpuBackend::sample(step, hollow_ == "sampling" ? logits.columns(0, 16) : logits);
  }

 private:
  std::string hollow_;
};

TEST(SelfTest, PassesSoundKernels) {
  for (const DType dtype : {DType::Float32, DType::Float16, DType::BFloat16}) {
    for (const int head_stride : {16, 80, 256, 1024}) {
      HollowBackend backend("none");
      ModelSpec spec = small_spec();
      std::get<AttentionSpec>(spec.layers[0][0]).head_dim = head_stride;
      for (const WeightFormat format : {WeightFormat::Dense, WeightFormat::Int4}) {
        spec.quantize(format);
        EXPECT_NO_THROW(self_test(backend, dtype, spec));
      }
      EXPECT_NO_THROW(self_test(backend, dtype, spec, CacheFormat::Fp8));
    }
  }
}

/// It gives every group the first one's scale.
class UngroupedBackend final : public cpu::CpuBackend {
 public:
  UngroupedBackend() : CpuBackend(1) {}

  void linear(Rows in, const Linear& layer, Rows out) override {
    Linear faulty = layer;
    faulty.weight.scales.shift = GroupScales::kWholeRow;
    CpuBackend::linear(in, faulty, out);
  }
};

TEST(SelfTest, ChecksTheFormatsOfACheckpoint) {
  ModelSpec spec = small_spec();
  for (const WeightFormat codes : kWeightFormats) {
    for (const int group : {0, 32, 256}) {
      const MatrixFormat format(codes, group, codes == WeightFormat::Fp8);
      if (!format.is_valid()) continue;
      spec.formats["layers.0.up"] = format;
      HollowBackend sound("none");
      EXPECT_NO_THROW(self_test(sound, DType::BFloat16, spec)) << name_of(codes);
      if (group == 0) continue;
      UngroupedBackend faulty;
      EXPECT_TRUE(fails_with(ErrorKind::Device, "the matrix product kernel gave",
                             [&] { self_test(faulty, DType::BFloat16, spec); }));
    }
  }
}

TEST(SelfTest, NamesAFaultyKernel) {
  for (const std::string kernel : {"matrix product", "norm", "attention", "sampling"}) {
    HollowBackend backend(kernel);
    EXPECT_TRUE(fails_with(ErrorKind::Device, "self-test in float16: the " + kernel + " kernel gave",
                           [&] { self_test(backend, DType::Float16, small_spec()); }));
  }
  HollowBackend backend("attention");
  EXPECT_TRUE(fails_with(ErrorKind::Device, "in float16 with an fp8 KV cache: the attention kernel gave",
                         [&] { self_test(backend, DType::Float16, small_spec(), CacheFormat::Fp8); }));
}

}  // namespace
}  // namespace shardwise
