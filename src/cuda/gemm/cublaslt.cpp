#include "cuda/gemm/cublaslt.hpp"

#include <cublasLt.h>
#include <dlfcn.h>

#include <map>
#include <tuple>

#include "core/errors.hpp"
#include "cuda/sizes.hpp"

namespace shardwise::cuda {
namespace {

constexpr size_t kMaxPlans = 4096;

/// Whether CUDA 13's libraries can run here. They load all the same where they cannot, and fail at their first use.
bool runs_cuda_13(int card) {
  constexpr int kCuda13 = 13000;  // Drivers support it from series 580 on.
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "report the driver's version");
  return card >= kOldestOfCuda13 && driver >= kCuda13;
}

// The library is never closed: it registers work to be done when the process exits.
void* open_library(const std::vector<std::string>& folders, int card) {
  const std::string own = str_cat("libcublasLt.so.", CUBLAS_VER_MAJOR);
  const int other_release = CUBLAS_VER_MAJOR == 12 && runs_cuda_13(card) ? 13 : 12;
  const std::string other = str_cat("libcublasLt.so.", other_release);
  for (const std::string& name : {own, other}) {
    if (void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD)) return library;
  }
  // Python's packages come before the system's, since PyTorch will want those if it is imported later.
  for (const std::string& name : {own, other}) {
    for (const std::string& folder : folders) {
      if (void* library = dlopen(str_cat(folder, "/", name).c_str(), RTLD_NOW)) return library;
    }
    if (void* library = dlopen(name.c_str(), RTLD_NOW)) return library;
  }
  fail(ErrorKind::Device, "cannot find ", own, "; install it with `pip install \"shardwise[cuda", CUBLAS_VER_MAJOR,
       "]\"`, add its folder to LD_LIBRARY_PATH, or use device=\"cpu\"");
}

template <class Function>
Function* find(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) fail(ErrorKind::Device, "this cuBLASLt lacks ", name, "; install that of CUDA 12 or 13");
  return reinterpret_cast<Function*>(symbol);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name being declared.
#define SHARDWISE_IMPORT(name) \
  decltype(&cublasLt##name) name = find<decltype(cublasLt##name)>(library, "cublasLt" #name)
// NOLINTEND(bugprone-macro-parentheses)

struct Api {
  void* library;
  SHARDWISE_IMPORT(Create);
  SHARDWISE_IMPORT(Destroy);
  SHARDWISE_IMPORT(GetStatusString);
  SHARDWISE_IMPORT(GetVersion);
  SHARDWISE_IMPORT(Matmul);
  SHARDWISE_IMPORT(MatmulAlgoGetHeuristic);
  SHARDWISE_IMPORT(MatmulDescCreate);
  SHARDWISE_IMPORT(MatmulDescDestroy);
  SHARDWISE_IMPORT(MatmulDescSetAttribute);
  SHARDWISE_IMPORT(MatmulPreferenceCreate);
  SHARDWISE_IMPORT(MatmulPreferenceDestroy);
  SHARDWISE_IMPORT(MatmulPreferenceSetAttribute);
  SHARDWISE_IMPORT(MatrixLayoutCreate);
  SHARDWISE_IMPORT(MatrixLayoutDestroy);

  void check(cublasStatus_t status, const char* action) const {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    fail(status == CUBLAS_STATUS_ALLOC_FAILED ? ErrorKind::OutOfMemory : ErrorKind::Device, "cuBLASLt could not ",
         action, ": ", GetStatusString(status));
  }
};

template <class Handle>
using Held = std::shared_ptr<std::remove_pointer_t<Handle>>;

/// Calls one of the library's constructors, and ties the result to its destructor.
template <class Handle, class Create, class... Arguments>
Held<Handle> make(const Api& api, Create create, cublasStatus_t (*destroy)(Handle), Arguments... arguments) {
  Handle handle = nullptr;
  api.check(create(&handle, arguments...), "set up a product");
  return {handle, destroy};
}

cudaDataType data_type(DType dtype) {
  switch (dtype) {
    case DType::Float32:
      return CUDA_R_32F;
    case DType::Float16:
      return CUDA_R_16F;
    case DType::BFloat16:
      return CUDA_R_16BF;
  }
  __builtin_unreachable();
}

cublasLtEpilogue_t epilogue_of(const Linear& layer) {
  const bool bias = layer.bias != nullptr;
  if (layer.activation == Activation::Relu) return bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
  if (layer.activation == Activation::GeluTanh) return bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
  return bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
}

/// One shape of product, and the algorithm chosen for it. The library is column-major, so it sees
/// out^T = weight * in^T.
class Plan {
 public:
  Plan(const Api& api, cublasLtHandle_t handle, Rows in, const Linear& layer, Rows out)
      : api_(api),
        product_(make(api, api.MatmulDescCreate, api.MatmulDescDestroy, CUBLAS_COMPUTE_32F, CUDA_R_32F)),
        weight_(layout(dense_rows(nullptr, layer.weight.dtype, layer.weight.outputs, layer.weight.inputs))),
        in_(layout(in)),
        out_(layout(out)) {
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue_of(layer));
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, layer.bias);

    const auto preference = make(api, api.MatmulPreferenceCreate, api.MatmulPreferenceDestroy);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      api.check(api.MatmulPreferenceSetAttribute(preference.get(), attribute, &value, sizeof(value)),
                "set up a product");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kBlasWorkspaceBytes);
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto operand : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                               CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(operand, uint32_t{32});  // Activations start on a multiple of kTile columns.
    }
    int found = 0;
    api.check(api.MatmulAlgoGetHeuristic(handle, product_.get(), weight_.get(), in_.get(), out_.get(), out_.get(),
                                         preference.get(), 1, &choice_, &found),
              "choose an algorithm");
    if (found == 0) api.check(CUBLAS_STATUS_NOT_SUPPORTED, "choose an algorithm");
  }

  void run(cublasLtHandle_t handle, Rows in, const Linear& layer, Rows out, void* workspace, cudaStream_t stream) {
    const float one = 1;
    const float zero = 0;
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, layer.bias);
    api_.check(
        api_.Matmul(handle, product_.get(), &one, layer.weight.data, weight_.get(), in.data, in_.get(), &zero, out.data,
                    out_.get(), out.data, out_.get(), &choice_.algo, workspace, kBlasWorkspaceBytes, stream),
        "multiply matrices");
  }

 private:
  Held<cublasLtMatrixLayout_t> layout(Rows rows) const {
    return make(api_, api_.MatrixLayoutCreate, api_.MatrixLayoutDestroy, data_type(rows.dtype), rows.width, rows.count,
                rows.stride);
  }

  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    api_.check(api_.MatmulDescSetAttribute(product_.get(), attribute, static_cast<const void*>(&value), sizeof(Value)),
               "set up a product");
  }

  const Api& api_;
  Held<cublasLtMatmulDesc_t> product_;
  Held<cublasLtMatrixLayout_t> weight_;
  Held<cublasLtMatrixLayout_t> in_;
  Held<cublasLtMatrixLayout_t> out_;
  cublasLtMatmulHeuristicResult_t choice_{};
};

}  // namespace

struct CublasLt::State {
  Api api;
  Held<cublasLtHandle_t> handle = make(api, api.Create, api.Destroy);
  Buffer workspace;
  std::map<std::tuple<int, int, int, ptrdiff_t, ptrdiff_t, DType, cublasLtEpilogue_t>, Plan> plans;
};

CublasLt::CublasLt(const std::vector<std::string>& folders, int card, MemoryLedger& ledger)
    : state_(new State{.api = {open_library(folders, card)}}) {
  state_->workspace = device_memory(kBlasWorkspaceBytes, Use::Workspace, ledger);
}

CublasLt::~CublasLt() = default;

size_t CublasLt::version() const { return state_->api.GetVersion(); }

// The library's GELU uses a fast tanh, whose error only a 16-bit result hides.
bool CublasLt::can_fuse(const Linear& layer, DType out) {
  const bool activation = layer.activation == Activation::None || layer.activation == Activation::Relu ||
                          (layer.activation == Activation::GeluTanh && out != DType::Float32);
  return activation && !layer.gated && (layer.bias == nullptr || out == layer.weight.dtype);
}

void CublasLt::multiply(Stream& stream, Rows in, const Linear& layer, Rows out) {
  if (state_->plans.size() >= kMaxPlans) state_->plans.clear();
  const std::tuple key{in.count, in.width, out.width, in.stride, out.stride, out.dtype, epilogue_of(layer)};
  Plan& plan = state_->plans.try_emplace(key, state_->api, state_->handle.get(), in, layer, out).first->second;
  plan.run(state_->handle.get(), in, layer, out, state_->workspace.data(), stream.handle());
}

}  // namespace shardwise::cuda
