// Runs a .envoi file that maps one row of float32 numbers to another.

#include <envoi/envoi.h>

#include <iostream>

int main(int count, char** arguments) try {
  if (count < 3) {
    std::cerr << "usage: score MODEL.envoi NUMBER ...\n";
    return 2;
  }
  std::vector<float> row;
  for (int index = 2; index < count; ++index) {
    row.push_back(std::stof(arguments[index]));
  }

  envoi::Model model(envoi::Program::open(arguments[1]));
  const std::vector<envoi::Tensor> inputs = {
      {.dtype = envoi::DType::Float32, .shape = {1, std::ssize(row)}, .data = row.data()}};
  const envoi::Tensor scores = model.run(inputs).at(0);

  if (scores.dtype != envoi::DType::Float32 || scores.shape.size() != 2 || scores.shape[0] != 1) {
    std::cerr << "the model's first output is not one row of float32\n";
    return 1;
  }
  std::cout << model.device() << ':';
  for (std::int64_t index = 0; index < scores.shape[1]; ++index) {
    std::cout << ' ' << static_cast<const float*>(scores.data)[index];
  }
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
