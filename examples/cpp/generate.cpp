// Continues several prompts at once with a language model. Each is token ids with spaces between.

#include <envoi/envoi.h>

#include <iostream>
#include <iterator>
#include <sstream>
#include <stdexcept>

namespace {

std::vector<envoi::Token> parse_tokens(const std::string& text) {
  std::istringstream words(text);
  std::vector<envoi::Token> tokens{std::istream_iterator<envoi::Token>(words), {}};
  if (!words.eof()) {
    throw std::invalid_argument("not token ids: " + text);
  }
  return tokens;
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 3) {
    std::cerr << "usage: generate MODEL.envoi 'ID ID ...' ...\n";
    return 2;
  }
  const envoi::Generator generator(envoi::Program::open(arguments[1]));
  std::vector<envoi::Sequence> sequences;
  for (int index = 2; index < count; ++index) {
    sequences.push_back(generator.sequence());
    sequences.back().start(parse_tokens(arguments[index]), {.max_tokens = 8});
  }

  // Waiting for the first reply advances the others too.
  for (envoi::Sequence& sequence : sequences) {
    while (const auto output = sequence.next()) {
      std::cout << output->token << ' ';
    }
    std::cout << '\n';
  }
  std::cout << generator.stats().steps << " steps on " << generator.device() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
