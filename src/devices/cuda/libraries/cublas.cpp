#include <cublasLt.h>

#include <numeric>

#include "devices/cuda/libraries/library_call.h"
#include "devices/cuda/libraries/matrix_layout.h"
#include "devices/cuda/system/driver.h"
#include "devices/cuda/system/shared_library.h"
#include "ir/text.h"

namespace envoi::cuda {
namespace {

struct Cublas {
  SharedLibrary library{ir::text("libcublasLt.so.", CUBLAS_VER_MAJOR),
                        "run pip install 'envoi[cuda]', or install the CUDA toolkit"};
  ENVOI_IMPORT(cublasLtCreate);
  ENVOI_IMPORT(cublasLtGetStatusString);
  ENVOI_IMPORT(cublasLtMatmul);
  ENVOI_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  ENVOI_IMPORT(cublasLtMatmulDescCreate);
  ENVOI_IMPORT(cublasLtMatmulDescDestroy);
  ENVOI_IMPORT(cublasLtMatmulDescSetAttribute);
  ENVOI_IMPORT(cublasLtMatmulPreferenceCreate);
  ENVOI_IMPORT(cublasLtMatmulPreferenceDestroy);
  ENVOI_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  ENVOI_IMPORT(cublasLtMatrixLayoutCreate);
  ENVOI_IMPORT(cublasLtMatrixLayoutDestroy);
  ENVOI_IMPORT(cublasLtMatrixLayoutSetAttribute);

  cublasLtHandle_t handle = nullptr;

  Cublas() { check(cublasLtCreate(&handle)); }

  void check(cublasStatus_t status) const {
    if (status != CUBLAS_STATUS_SUCCESS) {
      throw DeviceError(ir::text("cuBLASLt failed: ", cublasLtGetStatusString(status)));
    }
  }

  template <class Setter, class Object, class Attribute, class Value>
  void set(Setter setter, const Object& object, Attribute attribute, Value value) const {
    check(setter(object.get(), attribute, &value, sizeof(value)));
  }
};

const Cublas& cublas() {
  return one_for_each_gpu<Cublas>();
}

template <class Pointer>
using Shared = std::shared_ptr<std::remove_pointer_t<Pointer>>;

cudaDataType data_type(DType dtype) {
  switch (dtype) {
    case DType::Float16:
      return CUDA_R_16F;
    case DType::BFloat16:
      return CUDA_R_16BF;
    case DType::Float64:
      return CUDA_R_64F;
    default:
      return CUDA_R_32F;
  }
}

/// A view, as the column-major transpose that cuBLAS takes it for.
struct Matrices {
  Shared<cublasLtMatrixLayout_t> layout;
  cublasOperation_t operation;
  std::uint32_t alignment;

  Matrices(const bound::View& view, std::int64_t count) {
    const Cublas& api = cublas();
    const auto found = matrix_layout(view);
    if (!found) {
      throw DeviceError("cuBLASLt cannot read the strides of an operand");
    }
    const std::int64_t rows = view.dims[view.dims.size() - 2];
    const std::int64_t columns = view.dims.back();
    const std::int64_t batch_pitch = count == 1 ? 0 : found->batch_pitch;
    cublasLtMatrixLayout_t created = nullptr;
    api.check(api.cublasLtMatrixLayoutCreate(&created, data_type(view.dtype),
                                             found->transposed ? rows : columns,
                                             found->transposed ? columns : rows, found->pitch));
    layout.reset(created, api.cublasLtMatrixLayoutDestroy);
    api.set(api.cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
            static_cast<std::int32_t>(count));
    api.set(api.cublasLtMatrixLayoutSetAttribute, layout,
            CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch_pitch);
    operation = found->transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    const std::int64_t elements = std::gcd(std::gcd(view.offset, batch_pitch), found->pitch);
    alignment = std::gcd(elements * dtype_size(view.dtype), kOperandAlignment);
  }
};

bound::View dense_view(const ir::Type& type) {
  return {.dtype = type.dtype, .dims = type.dims(), .strides = ir::row_major_strides(type.dims())};
}

/// The result as the left operand's stack of matrices, which may have fewer axes than its type.
ir::Type result_type(const bound::Step& step) {
  ir::Dims dims = step.operands[0].dims;
  dims.back() = step.operands[1].dims.back();
  return {step.result.dtype, ir::to_shape(dims)};
}

std::int64_t matrix_count(const bound::View& view) {
  return ir::product(std::span(view.dims).first(view.dims.size() - 2));
}

/// Computes the transposed result as right x left, since cuBLAS is column-major.
class CublasCall final : public LibraryCall {
 public:
  explicit CublasCall(const bound::Step& step)
      : is_double_(step.result.dtype == DType::Float64),
        left_(step.operands[0], matrix_count(step.operands[0])),
        right_(step.operands[1], matrix_count(step.operands[0])),
        result_(dense_view(result_type(step)), matrix_count(step.operands[0])) {
    const Cublas& api = cublas();
    cublasLtMatmulDesc_t created = nullptr;
    api.check(api.cublasLtMatmulDescCreate(&created,
                                           is_double_ ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F,
                                           is_double_ ? CUDA_R_64F : CUDA_R_32F));
    product_.reset(created, api.cublasLtMatmulDescDestroy);
    const auto setter = api.cublasLtMatmulDescSetAttribute;
    api.set(setter, product_, CUBLASLT_MATMUL_DESC_TRANSA, right_.operation);
    api.set(setter, product_, CUBLASLT_MATMUL_DESC_TRANSB, left_.operation);
    choose_algorithm();
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return choice_.workspaceSize; }

  void enqueue(const Pointers& pointers, CUstream stream) const override {
    if (is_double_) {
      multiply<double>(pointers, stream);
    } else {
      multiply<float>(pointers, stream);
    }
  }

 private:
  void choose_algorithm() {
    const Cublas& api = cublas();
    cublasLtMatmulPreference_t created = nullptr;
    api.check(api.cublasLtMatmulPreferenceCreate(&created));
    const Shared<cublasLtMatmulPreference_t> wishes(created, api.cublasLtMatmulPreferenceDestroy);
    const auto wish = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      api.set(api.cublasLtMatmulPreferenceSetAttribute, wishes, attribute, value);
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{kMaxLibraryWorkspace});
    wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, right_.alignment);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, left_.alignment);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, result_.alignment);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, result_.alignment);
    int found = 0;
    api.check(api.cublasLtMatmulAlgoGetHeuristic(
        api.handle, product_.get(), right_.layout.get(), left_.layout.get(), result_.layout.get(),
        result_.layout.get(), wishes.get(), 1, &choice_, &found));
    api.check(found == 1 ? choice_.state : CUBLAS_STATUS_NOT_SUPPORTED);
  }

  template <class Scalar>
  void multiply(const Pointers& pointers, CUstream stream) const {
    const Cublas& api = cublas();
    const Scalar one = 1;
    const Scalar zero = 0;
    api.check(api.cublasLtMatmul(
        api.handle, product_.get(), &one, pointers.right, right_.layout.get(), pointers.left,
        left_.layout.get(), &zero, pointers.result, result_.layout.get(), pointers.result,
        result_.layout.get(), &choice_.algo, pointers.workspace, choice_.workspaceSize, stream));
  }

  bool is_double_;
  Matrices left_;
  Matrices right_;
  Matrices result_;
  Shared<cublasLtMatmulDesc_t> product_;
  cublasLtMatmulHeuristicResult_t choice_{};
};

}  // namespace

std::unique_ptr<LibraryCall> make_cublas_call(const bound::Step& step) {
  return std::make_unique<CublasCall>(step);
}

}  // namespace envoi::cuda
