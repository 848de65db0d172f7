#pragma once

/// MLX's settings for memory are the whole process's, so these change them as little as they can.
namespace envoi::mlx_device {

/// MLX keeps freed memory for arrays of the same size, up to about all that the machine has.
void return_freed_memory();

/// Does that if the freed memory has grown to a large share of the machine's.
void bound_freed_memory();

/// While one exists, macOS may not page out MLX's memory. Decoding would otherwise stall on the
/// weights of a model that nearly fills the machine.
class WiredMemory {
 public:
  WiredMemory();
  WiredMemory(const WiredMemory&) = delete;
  WiredMemory& operator=(const WiredMemory&) = delete;
  ~WiredMemory();
};

}  // namespace envoi::mlx_device
