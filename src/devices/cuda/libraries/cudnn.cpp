#include <cudnn.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <vector>

#include "devices/cuda/libraries/library_call.h"
#include "devices/cuda/system/driver.h"
#include "devices/cuda/system/shared_library.h"
#include "ir/text.h"

namespace envoi::cuda {
namespace {

struct Cudnn {
  SharedLibrary library{ir::text("libcudnn.so.", CUDNN_MAJOR),
                        "run pip install 'envoi[cuda]', or install cuDNN"};
  ENVOI_IMPORT(cudnnConvolutionForward);
  ENVOI_IMPORT(cudnnCreate);
  ENVOI_IMPORT(cudnnCreateConvolutionDescriptor);
  ENVOI_IMPORT(cudnnCreateFilterDescriptor);
  ENVOI_IMPORT(cudnnCreateTensorDescriptor);
  ENVOI_IMPORT(cudnnDestroyConvolutionDescriptor);
  ENVOI_IMPORT(cudnnDestroyFilterDescriptor);
  ENVOI_IMPORT(cudnnDestroyTensorDescriptor);
  ENVOI_IMPORT(cudnnGetConvolutionForwardWorkspaceSize);
  ENVOI_IMPORT(cudnnGetErrorString);
  ENVOI_IMPORT(cudnnSetConvolutionGroupCount);
  ENVOI_IMPORT(cudnnSetConvolutionMathType);
  ENVOI_IMPORT(cudnnSetConvolutionNdDescriptor);
  ENVOI_IMPORT(cudnnSetFilterNdDescriptor);
  ENVOI_IMPORT(cudnnSetStream);
  ENVOI_IMPORT(cudnnSetTensorNdDescriptorEx);

  /// One thread at a time may use the handle.
  std::mutex mutex;
  cudnnHandle_t handle = nullptr;

  Cudnn() { check(cudnnCreate(&handle)); }

  void check(cudnnStatus_t status) const {
    if (status != CUDNN_STATUS_SUCCESS) {
      throw DeviceError(ir::text("cuDNN failed: ", cudnnGetErrorString(status)));
    }
  }

  template <class Object>
  std::shared_ptr<Object> make(cudnnStatus_t (*create)(Object**),
                               cudnnStatus_t (*destroy)(Object*)) const {
    Object* object = nullptr;
    check(create(&object));
    return {object, destroy};
  }
};

Cudnn& cudnn() {
  return one_for_each_gpu<Cudnn>();
}

/// cuDNN needs two spatial axes at least.
std::vector<int> spatial(std::span<const std::int64_t> entries, int filler) {
  std::vector<int> result(entries.size() == 1 ? 1 : 0, filler);
  result.insert(result.end(), entries.begin(), entries.end());
  return result;
}

/// cuDNN lists the channels second, whatever the layout.
std::vector<int> channels_second(const ir::Dims& dims) {
  std::vector<int> result = spatial(std::span(dims).subspan(1, dims.size() - 2), 1);
  result.insert(result.begin(), {static_cast<int>(dims.front()), static_cast<int>(dims.back())});
  return result;
}

std::shared_ptr<cudnnTensorStruct> describe_tensor(const ir::Dims& dims) {
  const Cudnn& api = cudnn();
  auto tensor = api.make(api.cudnnCreateTensorDescriptor, api.cudnnDestroyTensorDescriptor);
  const std::vector<int> sizes = channels_second(dims);
  api.check(api.cudnnSetTensorNdDescriptorEx(tensor.get(), CUDNN_TENSOR_NHWC, CUDNN_DATA_FLOAT,
                                             static_cast<int>(sizes.size()), sizes.data()));
  return tensor;
}

std::shared_ptr<cudnnFilterStruct> describe_filter(const bound::View& weights) {
  const Cudnn& api = cudnn();
  auto filter = api.make(api.cudnnCreateFilterDescriptor, api.cudnnDestroyFilterDescriptor);
  const std::vector<int> sizes = channels_second(weights.dims);
  api.check(api.cudnnSetFilterNdDescriptor(filter.get(), CUDNN_DATA_FLOAT, CUDNN_TENSOR_NHWC,
                                           static_cast<int>(sizes.size()), sizes.data()));
  return filter;
}

std::shared_ptr<cudnnConvolutionStruct> describe_convolution(const ir::Convolution& op) {
  const Cudnn& api = cudnn();
  auto convolution =
      api.make(api.cudnnCreateConvolutionDescriptor, api.cudnnDestroyConvolutionDescriptor);
  const std::vector<int> padding = spatial(ir::to_dims(op.before), 0);
  api.check(api.cudnnSetConvolutionNdDescriptor(convolution.get(), static_cast<int>(padding.size()),
                                                padding.data(), spatial(op.strides, 1).data(),
                                                spatial(op.dilations, 1).data(),
                                                CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
  api.check(api.cudnnSetConvolutionGroupCount(convolution.get(), static_cast<int>(op.groups)));
  api.check(api.cudnnSetConvolutionMathType(convolution.get(), CUDNN_FMA_MATH));
  return convolution;
}

class CudnnCall final : public LibraryCall {
 public:
  CudnnCall(const bound::Step& step, const ir::Convolution& op)
      : input_(describe_tensor(step.operands[0].dims)),
        result_(describe_tensor(step.result.dims())),
        filter_(describe_filter(step.operands[1])),
        convolution_(describe_convolution(op)) {
    // The FFT and Winograd algorithms lose digits, and spread a NaN beyond its windows.
    Cudnn& api = cudnn();
    const std::scoped_lock lock(api.mutex);
    const auto try_algorithm = [&](cudnnConvolutionFwdAlgo_t algorithm) {
      std::size_t bytes = 0;
      const cudnnStatus_t status = api.cudnnGetConvolutionForwardWorkspaceSize(
          api.handle, input_.get(), filter_.get(), convolution_.get(), result_.get(), algorithm,
          &bytes);
      if (status == CUDNN_STATUS_SUCCESS) {
        algorithm_ = algorithm;
        workspace_bytes_ = bytes;
      }
      return status;
    };
    if (try_algorithm(CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM) != CUDNN_STATUS_SUCCESS) {
      api.check(try_algorithm(CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM));
    } else if (workspace_bytes_ > workspace_limit(step)) {
      // It needs no workspace, but does not take three spatial axes.
      try_algorithm(CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM);
    }
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return workspace_bytes_; }

  void enqueue(const Pointers& pointers, CUstream stream) const override {
    Cudnn& api = cudnn();
    const std::scoped_lock lock(api.mutex);
    const float one = 1;
    const float zero = 0;
    api.check(api.cudnnSetStream(api.handle, stream));
    const cudnnStatus_t status = api.cudnnConvolutionForward(
        api.handle, &one, input_.get(), pointers.left, filter_.get(), pointers.right,
        convolution_.get(), algorithm_, pointers.workspace, workspace_bytes_, &zero, result_.get(),
        pointers.result);
    // The handle outlives the stream.
    api.cudnnSetStream(api.handle, nullptr);
    api.check(status);
  }

 private:
  /// Some kernels work on copies of their operands in another layout.
  static std::size_t workspace_limit(const bound::Step& step) {
    const std::int64_t elements = step.result.count() + ir::product(step.operands[0].dims);
    return kMaxLibraryWorkspace + elements * dtype_size(step.result.dtype);
  }

  std::shared_ptr<cudnnTensorStruct> input_;
  std::shared_ptr<cudnnTensorStruct> result_;
  std::shared_ptr<cudnnFilterStruct> filter_;
  std::shared_ptr<cudnnConvolutionStruct> convolution_;
  cudnnConvolutionFwdAlgo_t algorithm_{};
  std::size_t workspace_bytes_ = 0;
};

}  // namespace

std::unique_ptr<LibraryCall> make_cudnn_call(const bound::Step& step) {
  if (!step.anchor) {
    throw DeviceError("cuDNN was given a step that is no convolution");
  }
  return std::make_unique<CudnnCall>(step, std::get<ir::Convolution>(*step.anchor));
}

}  // namespace envoi::cuda
