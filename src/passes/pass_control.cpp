#include "passes/pass_control.h"

#include <filesystem>
#include <fstream>

#include "core/error.h"

namespace weft {

void PassControl::dump(std::string_view file_name, std::string_view contents) {
  std::error_code ignored;  // the write below fails too
  std::filesystem::create_directories(dump_folder, ignored);
  const std::string digits = text(dumped++);
  const std::string number = std::string(digits.size() < 4 ? 4 - digits.size() : 0, '0') + digits;
  const std::string path = text(dump_folder, "/", number, "-", file_name);
  std::ofstream file(path);
  file << contents << std::flush;
  check(file.good(), "WEFT_DUMP: cannot write ", path, ", expected a folder that can be written to");
}

}  // namespace weft
