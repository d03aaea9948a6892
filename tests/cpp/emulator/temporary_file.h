#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

#include "emulator/emulator.h"

namespace weft::emulator {

class TemporaryFile {
 public:
  explicit TemporaryFile(std::string_view contents = {})
      : path_(std::filesystem::temp_directory_path() / "weft-emulator-XXXXXX") {
    require(close(mkstemp(path_.data())) == 0, "cannot create ", path_);
    require((std::ofstream(path_) << contents << std::flush).good(), "cannot write ", path_);
  }
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile() { unlink(path_.c_str()); }

  const char* path() const { return path_.c_str(); }
  std::string contents() const { return (std::ostringstream() << std::ifstream(path_).rdbuf()).str(); }

 private:
  std::string path_;
};

}  // namespace weft::emulator
