#pragma once

#include <cuda.h>

#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <type_traits>

#include "devices/cuda/gpu.h"
#include "devices/cuda/system/shared_library.h"

namespace envoi::cuda {

/// Throws DeviceError if there is no driver, or it is too old for our version of CUDA.
SharedLibrary open_driver();

struct DriverApi {
  SharedLibrary library = open_driver();
  ENVOI_IMPORT(cuCtxGetCurrent);
  ENVOI_IMPORT(cuCtxPopCurrent);
  ENVOI_IMPORT(cuCtxPushCurrent);
  ENVOI_IMPORT(cuDeviceGet);
  ENVOI_IMPORT(cuDeviceGetAttribute);
  ENVOI_IMPORT(cuDeviceGetCount);
  ENVOI_IMPORT(cuDeviceGetName);
  ENVOI_IMPORT(cuDevicePrimaryCtxRetain);
  ENVOI_IMPORT(cuEventCreate);
  ENVOI_IMPORT(cuEventDestroy);
  ENVOI_IMPORT(cuEventElapsedTime);
  ENVOI_IMPORT(cuEventRecord);
  ENVOI_IMPORT(cuEventSynchronize);
  ENVOI_IMPORT(cuFuncSetAttribute);
  ENVOI_IMPORT(cuGetErrorString);
  ENVOI_IMPORT(cuGraphAddDependencies);
  ENVOI_IMPORT(cuGraphAddKernelNode);
  ENVOI_IMPORT(cuGraphCreate);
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
  ENVOI_IMPORT(cuMemGetInfo);
  ENVOI_IMPORT(cuMemHostAlloc);
  ENVOI_IMPORT(cuMemcpyDtoDAsync);
  ENVOI_IMPORT(cuMemcpyDtoHAsync);
  ENVOI_IMPORT(cuMemcpyHtoDAsync);
  ENVOI_IMPORT(cuMemsetD8Async);
  ENVOI_IMPORT(cuModuleGetFunction);
  ENVOI_IMPORT(cuModuleLoadData);
  ENVOI_IMPORT(cuModuleUnload);
  ENVOI_IMPORT(cuStreamBeginCaptureToGraph);
  ENVOI_IMPORT(cuStreamCreate);
  ENVOI_IMPORT(cuStreamDestroy);
  ENVOI_IMPORT(cuStreamEndCapture);
  ENVOI_IMPORT(cuStreamGetCaptureInfo);
  ENVOI_IMPORT(cuStreamGetId);
  ENVOI_IMPORT(cuStreamSynchronize);
  ENVOI_IMPORT(cuStreamWaitEvent);
  ENVOI_IMPORT(cuTensorMapEncodeIm2col);
  ENVOI_IMPORT(cuTensorMapEncodeTiled);
  ENVOI_IMPORT(cuThreadExchangeStreamCaptureMode);
};

/// Throws DeviceError if there is no driver.
const DriverApi& driver();

/// Throws DeviceError, saying what failed, unless `result` is success.
void check(CUresult result, std::string_view action);

/// The visible GPU of that number. Throws DeviceError if there is none, or it is too old.
Gpu find_gpu(int index = 0);

/// That GPU's primary context, which PyTorch uses too.
CUcontext primary_context(int index = 0);
/// Null if this thread has none.
CUcontext current_context();

/// Makes a context current for a while.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool pushed_;
};

/// The current context's own T, which is never destroyed.
template <class T>
T& one_for_each_gpu() {
  static std::mutex mutex;
  static auto& instances = *new std::map<CUcontext, T>();
  const std::scoped_lock lock(mutex);
  return instances.try_emplace(current_context()).first->second;
}

/// It is made while its handle's context is current. Failures are ignored: at exit the driver may
/// be gone already.
template <class Pointer, auto kDestroy>
struct Destroyer {
  CUcontext context = current_context();

  void operator()(Pointer handle) const {
    const ContextScope scope(context);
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
