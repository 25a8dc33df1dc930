#include <numeric>

#include "core/errors.hpp"
#include "load/sharded_folder.hpp"
#include "runtime/engine.hpp"
#include "shardwise/shardwise.hpp"

namespace shardwise {
namespace {

CacheFormat cache_format_named(const std::string& name) {
  if (name == "auto") return CacheFormat::Dense;
  if (name == "fp8" || name == "fp8_e4m3") return CacheFormat::Fp8;
  fail(ErrorKind::Config, "kv_cache_dtype \"", name, R"(" is not supported; use "fp8", or omit it to keep the dtype)");
}

EngineOptions engine_options(const LoadOptions& given, DType stored) {
  const std::optional<DType> dtype = given.dtype ? dtype_named(*given.dtype) : stored;
  if (!dtype) {
    fail(ErrorKind::Config, "dtype \"", *given.dtype, R"(" is not supported; use "float32", "float16" or "bfloat16")");
  }
  // g++ 12 destroys `devices` twice if a later initialiser throws.
  const CacheFormat cache_format = cache_format_named(given.kv_cache_dtype.value_or("auto"));
  return {.devices = {.names = given.devices,
                      .stages = given.pp,
                      .dtype = *dtype,
                      .reproducible = given.reproducible,
                      .offload = given.offload,
                      .memory = given.memory,
                      .threads = given.threads},
          .kv_cache_bytes = given.kv_cache_bytes,
          .cache_format = cache_format};
}

}  // namespace

struct __attribute__((visibility("hidden"))) Model::State {
  State(const ShardedFolder& folder, const LoadOptions& options)
      : engine(
            folder.manifest.spec, folder.tensors, engine_options(options, folder.manifest.dtype),
            [](const ReadingNotice&) {}, [] {}) {}

  Progress run(RequestSpec spec) {
    const std::shared_ptr<Request> request = engine.submit({std::move(spec)}).front();
    while (!request->wait(Request::Until::End, std::chrono::hours(1))) {
    }
    return request->take_all();
  }

  Engine engine;
};

Model::Model(const std::filesystem::path& folder, const LoadOptions& options)
    : state_(std::make_unique<State>(ShardedFolder(folder), options)) {}

Model::Model(Model&& other) noexcept = default;
Model& Model::operator=(Model&& other) noexcept = default;
Model::~Model() = default;

int Model::vocabulary() const { return state_->engine.spec().vocabulary; }

std::vector<int32_t> Model::generate(std::span<const int32_t> prompt, const GenerateOptions& options) const {
  RequestSpec request{
      .prompt = {prompt.begin(), prompt.end()},
      .max_new_tokens = options.max_new_tokens,
      .end_tokens = options.end_tokens,
      .sampling = {options.temperature, options.top_k, options.top_p, options.min_p, options.repetition_penalty},
      .seed = options.seed};
  return state_->run(std::move(request)).tokens;
}

std::vector<float> Model::logits(std::span<const int32_t> prompt) const {
  RequestSpec request{.prompt = {prompt.begin(), prompt.end()},
                      .scored_positions = std::vector<int32_t>(prompt.size())};
  std::iota(request.scored_positions.begin(), request.scored_positions.end(), 0);
  return state_->run(std::move(request)).logits;
}

}  // namespace shardwise
