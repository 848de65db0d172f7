// Continues a text with ExecuTorch's TextLLMRunner, on a .pte from `envoi export --llm-runner`.

#include <executorch/extension/llm/runner/text_llm_runner.h>

#include <iostream>

namespace llm = executorch::extension::llm;

int main(int count, char** arguments) {
  if (count != 4) {
    std::cerr << "usage: complete MODEL.pte tokenizer.json PROMPT\n";
    return 2;
  }
  const auto runner = llm::create_text_llm_runner(arguments[1], llm::load_tokenizer(arguments[2]));
  if (runner == nullptr) {
    std::cerr << "ExecuTorch cannot load the model or the tokenizer\n";
    return 1;
  }

  // The runner prints the text as it comes.
  const auto error = runner->generate(arguments[3], {.max_new_tokens = 64, .temperature = 0});
  if (error != executorch::runtime::Error::Ok) {
    std::cerr << "ExecuTorch failed with code " << static_cast<int>(error) << '\n';
    return 1;
  }
}
