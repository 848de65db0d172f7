#include <cufft.h>
#include <cufftXt.h>

#include <span>
#include <vector>

#include "devices/cuda/libraries/library_call.h"
#include "devices/cuda/system/shared_library.h"
#include "ir/text.h"

namespace envoi::cuda {
namespace {

struct Cufft {
  SharedLibrary library{ir::text("libcufft.so.", CUFFT_VER_MAJOR),
                        "run pip install 'envoi[cuda]', or install the CUDA toolkit"};
  ENVOI_IMPORT(cufftCreate);
  ENVOI_IMPORT(cufftDestroy);
  ENVOI_IMPORT(cufftMakePlanMany64);
  ENVOI_IMPORT(cufftSetAutoAllocation);
  ENVOI_IMPORT(cufftSetStream);
  ENVOI_IMPORT(cufftSetWorkArea);
  ENVOI_IMPORT(cufftXtExec);
};

const Cufft& cufft() {
  static const auto* api = new Cufft;
  return *api;
}

void check(cufftResult status) {
  if (status == CUFFT_ALLOC_FAILED) {
    throw DeviceError("cuFFT is out of memory");
  }
  if (status != CUFFT_SUCCESS) {
    throw DeviceError(ir::text("cuFFT failed with the status ", static_cast<int>(status)));
  }
}

cufftType transform_type(const ir::Fft& op, DType dtype) {
  const bool is_double = dtype == DType::Float64;
  if (!op.takes_pairs()) {
    return is_double ? CUFFT_D2Z : CUFFT_R2C;
  }
  if (!op.gives_pairs()) {
    return is_double ? CUFFT_Z2D : CUFFT_C2R;
  }
  return is_double ? CUFFT_Z2Z : CUFFT_C2C;
}

struct Handle {
  cufftHandle value = 0;

  Handle() { check(cufft().cufftCreate(&value)); }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() { cufft().cufftDestroy(value); }
};

class CufftCall final : public LibraryCall {
 public:
  CufftCall(const ir::Fft& op, const bound::View& operand)
      : direction_(op.is_forward() ? CUFFT_FORWARD : CUFFT_INVERSE) {
    const ir::Dims dims = ir::to_dims(op.lengths);
    std::vector<long long> lengths(dims.begin(), dims.end());
    const std::size_t batch_axes = operand.dims.size() - dims.size() - (op.takes_pairs() ? 1 : 0);
    const std::int64_t batch = ir::product(std::span(operand.dims).first(batch_axes));
    check(cufft().cufftSetAutoAllocation(plan_.value, 0));
    // With no embedding, both sides are dense and the strides are not read.
    check(cufft().cufftMakePlanMany64(plan_.value, static_cast<int>(lengths.size()), lengths.data(),
                                      nullptr, 1, 1, nullptr, 1, 1,
                                      transform_type(op, operand.dtype), batch, &workspace_bytes_));
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return workspace_bytes_; }

  void enqueue(const Pointers& pointers, CUstream stream) const override {
    check(cufft().cufftSetStream(plan_.value, stream));
    check(cufft().cufftSetWorkArea(plan_.value, pointers.workspace));
    check(cufft().cufftXtExec(plan_.value, const_cast<void*>(pointers.left), pointers.result,
                              direction_));
  }

 private:
  Handle plan_;
  int direction_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace

std::unique_ptr<LibraryCall> make_cufft_call(const bound::Step& step) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the route is that of an Fft.
  return std::make_unique<CufftCall>(std::get<ir::Fft>(step.anchor.value()), step.operands[0]);
}

}  // namespace envoi::cuda
