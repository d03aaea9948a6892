// Continues token ids with a language model that export_chat.py wrote. The file holds the key-value cache, so each call
// takes only the tokens that are new.
#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include "weft/weft.h"

int main(int count, char** arguments) try {
  if (count < 4) {
    std::fputs("usage: continue_tokens MODEL.safetensors NEW_TOKENS ID...\n", stderr);
    return 2;
  }
  const weft::Module model = weft::load(arguments[1]);
  std::vector<int64_t> ids;
  for (int i = 3; i < count; ++i) ids.push_back(std::stoll(arguments[i]));

  for (int left = std::stoi(arguments[2]); left > 0; --left) {
    const weft::Tensor logits = model(weft::tensor(ids, {1, std::ssize(ids)}));
    ids = {weft::argmax(logits, -1).item<int64_t>()};
    std::printf("%s%c", std::to_string(ids[0]).c_str(), left > 1 ? ' ' : '\n');
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
