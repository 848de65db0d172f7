// Runs a .pte file that maps one row of float32 numbers to another, with ExecuTorch's Module.
// Linking envoi::executorch registers the backend, so this file names nothing of Envoi's.

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <iostream>
#include <string>
#include <vector>

int main(int count, char** arguments) try {
  if (count < 3) {
    std::cerr << "usage: score_pte MODEL.pte NUMBER ...\n";
    return 2;
  }
  std::vector<float> row;
  for (int index = 2; index < count; ++index) {
    row.push_back(std::stof(arguments[index]));
  }

  executorch::extension::Module module(arguments[1]);
  const auto input = executorch::extension::from_blob(row.data(), {1, count - 2});
  const auto outputs = module.forward(input);
  if (!outputs.ok()) {
    std::cerr << "ExecuTorch failed with code " << static_cast<int>(outputs.error()) << '\n';
    return 1;
  }

  const auto scores = outputs->at(0).toTensor();
  if (scores.scalar_type() != executorch::aten::ScalarType::Float) {
    std::cerr << "the model's first output is not float32\n";
    return 1;
  }
  for (ssize_t index = 0; index < scores.numel(); ++index) {
    std::cout << scores.const_data_ptr<float>()[index] << ' ';
  }
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
