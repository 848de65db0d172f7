#include "devices/cuda/sequence.h"

#include <utility>

namespace envoi::cuda {

void Sequence::add(KernelCall call, bool moves) {
  if (moves) {
    moving_kernels_.push_back(kernels_.size());
  }
  kernels_.push_back(std::move(call));
  order_.emplace_back();
}

void Sequence::add(const LibraryCall& call, const LibraryCall::Pointers& pointers) {
  order_.emplace_back([&call, pointers](CUstream stream) { call.enqueue(pointers, stream); });
}

void Sequence::record(CUstream stream, bool overlap) {
  constexpr std::size_t kMaxDirectLaunches = 2;
  overlap_ = overlap;
  if (kernels_.size() == order_.size() && kernels_.size() <= kMaxDirectLaunches) {
    return;
  }
  recording_.emplace(stream, [&] {
    auto kernel = kernels_.begin();
    bool follows_kernel = false;
    for (const auto& library_call : order_) {
      if (library_call) {
        library_call(stream);
      } else {
        kernel->enqueue(stream, overlap && follows_kernel);
        kernel->find_node(stream);
        ++kernel;
      }
      follows_kernel = !library_call;
    }
  });
}

void Sequence::rebind(const AddressBook& book) {
  for (const std::size_t position : moving_kernels_) {
    if (kernels_[position].bind(book) && recording_) {
      kernels_[position].patch(*recording_);
    }
  }
}

void Sequence::launch(const AddressBook& book, CUstream stream) {
  rebind(book);
  if (recording_) {
    recording_->replay(stream);
    return;
  }
  for (KernelCall& kernel : kernels_) {
    kernel.enqueue(stream, overlap_ && &kernel != kernels_.data());
  }
}

void Sequence::launch_marked(const AddressBook& book, CUstream stream,
                             std::vector<OwnedEvent>& marks) {
  rebind(book);
  auto kernel = kernels_.begin();
  for (const auto& library_call : order_) {
    if (library_call) {
      library_call(stream);
    } else {
      kernel->enqueue(stream, false);
      ++kernel;
    }
    add_mark(stream, marks);
  }
}

void add_mark(CUstream stream, std::vector<OwnedEvent>& marks) {
  marks.push_back(make_event(CU_EVENT_DEFAULT));
  check(driver().cuEventRecord(marks.back().get(), stream), "time a kernel");
}

}  // namespace envoi::cuda
