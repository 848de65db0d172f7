#pragma once

#include <cuda.h>

#include <memory>
#include <string_view>
#include <type_traits>

#include "devices/cuda/gpu.h"
#include "devices/cuda/system/shared_library.h"

namespace envoi::cuda {

/// Throws DeviceError if there is no driver, or it is too old for our version of CUDA.
SharedLibrary open_driver();

struct DriverApi {
  SharedLibrary library = open_driver();
  ENVOI_IMPORT(cuCtxPopCurrent);
  ENVOI_IMPORT(cuCtxPushCurrent);
  ENVOI_IMPORT(cuDeviceGet);
  ENVOI_IMPORT(cuDeviceGetAttribute);
  ENVOI_IMPORT(cuDeviceGetName);
  ENVOI_IMPORT(cuDevicePrimaryCtxRetain);
  ENVOI_IMPORT(cuEventCreate);
  ENVOI_IMPORT(cuEventDestroy);
  ENVOI_IMPORT(cuEventElapsedTime);
  ENVOI_IMPORT(cuEventRecord);
  ENVOI_IMPORT(cuEventSynchronize);
  ENVOI_IMPORT(cuFuncSetAttribute);
  ENVOI_IMPORT(cuGetErrorString);
  ENVOI_IMPORT(cuGraphDestroy);
  ENVOI_IMPORT(cuGraphExecDestroy);
  ENVOI_IMPORT(cuGraphExecKernelNodeSetParams);
  ENVOI_IMPORT(cuGraphInstantiate);
  ENVOI_IMPORT(cuGraphLaunch);
  ENVOI_IMPORT(cuInit);
  ENVOI_IMPORT(cuLaunchKernelEx);
  ENVOI_IMPORT(cuMemAlloc);
  ENVOI_IMPORT(cuMemFree);
  ENVOI_IMPORT(cuMemFreeHost);
  ENVOI_IMPORT(cuMemHostAlloc);
  ENVOI_IMPORT(cuMemcpyDtoDAsync);
  ENVOI_IMPORT(cuMemcpyDtoHAsync);
  ENVOI_IMPORT(cuMemcpyHtoDAsync);
  ENVOI_IMPORT(cuMemsetD8Async);
  ENVOI_IMPORT(cuModuleGetFunction);
  ENVOI_IMPORT(cuModuleLoadData);
  ENVOI_IMPORT(cuModuleUnload);
  ENVOI_IMPORT(cuStreamBeginCapture);
  ENVOI_IMPORT(cuStreamCreate);
  ENVOI_IMPORT(cuStreamDestroy);
  ENVOI_IMPORT(cuStreamEndCapture);
  ENVOI_IMPORT(cuStreamGetCaptureInfo);
  ENVOI_IMPORT(cuStreamGetId);
  ENVOI_IMPORT(cuStreamSynchronize);
  ENVOI_IMPORT(cuStreamWaitEvent);
  ENVOI_IMPORT(cuTensorMapEncodeIm2col);
  ENVOI_IMPORT(cuTensorMapEncodeTiled);
};

/// Throws DeviceError if there is no driver.
const DriverApi& driver();

/// Throws DeviceError, saying what failed, unless `result` is success.
void check(CUresult result, std::string_view action);

/// The first visible GPU. Throws DeviceError if there is none, or it is too old.
Gpu find_gpu();

/// Makes that GPU's primary context, which PyTorch uses too, current for a while.
class ContextScope {
 public:
  ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool pushed_;
};

/// Failures are ignored: at exit the driver may be gone already.
template <class Pointer, auto kDestroy>
struct Destroyer {
  void operator()(Pointer handle) const {
    const ContextScope scope;
    (driver().*kDestroy)(handle);
  }
};

template <class Pointer, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, Destroyer<Pointer, kDestroy>>;

using OwnedEvent = Owned<CUevent, &DriverApi::cuEventDestroy>;
using OwnedStream = Owned<CUstream, &DriverApi::cuStreamDestroy>;

OwnedEvent make_event(unsigned flags);
/// A stream that does not wait for the default one.
OwnedStream make_stream();
void synchronize(CUstream stream);

}  // namespace envoi::cuda
