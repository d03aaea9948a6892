// A safetensors file: the header's length in 8 bytes, the header, and then the weights with no gaps.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "serialize/checksum.h"
#include "serialize/header.h"

namespace weft::serialize {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kLengthBytes = 8;

[[noreturn]] void fail_with_errno() { fail(ErrorKind::Value, std::generic_category().message(errno)); }

class OpenFile {
 public:
  explicit OpenFile(int descriptor) : descriptor_(descriptor) {
    if (descriptor < 0) fail_with_errno();
  }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() { close(descriptor_); }

  int descriptor() const { return descriptor_; }

  int64_t size() const {
    struct stat status {};
    if (fstat(descriptor_, &status) != 0) fail_with_errno();
    check(S_ISREG(status.st_mode), "it is not a regular file");
    return status.st_size;
  }

  // Not mapped, since a file that shrinks under a mapping kills the process.
  void read_next(void* to, int64_t bytes) const {
    for (int64_t done = 0; done < bytes;) {
      const ssize_t count = read(descriptor_, static_cast<char*>(to) + done, bytes - done);
      if (count < 0 && errno != EINTR) fail_with_errno();
      check(count != 0, "truncated while it was being read");
      done += std::max<ssize_t>(count, 0);
    }
  }

  void append(const void* from, int64_t bytes) const {
    for (int64_t done = 0; done < bytes;) {
      const ssize_t count = write(descriptor_, static_cast<const char*>(from) + done, bytes - done);
      if (count < 0 && errno != EINTR) fail_with_errno();
      done += std::max<ssize_t>(count, 0);
    }
  }

 private:
  int descriptor_;
};

std::string read_header_bytes(const OpenFile& file, int64_t size) {
  check(size > kLengthBytes, "truncated: it has only ", size, " bytes");
  uint64_t length = 0;
  file.read_next(&length, kLengthBytes);
  std::string bytes(1, '\0');
  file.read_next(bytes.data(), 1);
  check(bytes[0] == '{' && length > 0, "not a Weft model: it does not begin as a safetensors file does");
  if (length > kMostHeaderBytes) {
    fail(ErrorKind::Memory, "too large: its header has ", length, " bytes, expected at most ", kMostHeaderBytes);
  }
  check(static_cast<int64_t>(length) <= size - kLengthBytes, "truncated: it has ", size,
        " bytes, but its header alone needs ", length + kLengthBytes);
  bytes.resize(length);
  file.read_next(bytes.data() + 1, std::ssize(bytes) - 1);
  return bytes;
}

// PyTorch and NumPy take any byte but 0 for true, and Pillow's masks hold 255.
void normalise_bools(uint8_t* to, const uint8_t* from, int64_t count) {
  std::transform(from, from + count, to, [](uint8_t flag) { return flag != 0; });
}

void read_weight_data(const OpenFile& file, const Extent& extent, Weight& weight) {
  // Small enough to be summed while it is in cache.
  constexpr int64_t kChunk = int64_t{256} << 10;
  weight.tensor = Tensor::empty(weight.tensor.dtype, weight.tensor.layout);
  auto* const data = static_cast<uint8_t*>(weight.tensor.data);
  const int64_t bytes = extent.end - extent.begin;
  uint32_t sum = 0;
  for (int64_t done = 0; done < bytes; done += kChunk) {
    const int64_t count = std::min(kChunk, bytes - done);
    file.read_next(data + done, count);
    sum = checksum(data + done, count, sum);
  }
  check(sum == extent.checksum, "corrupt: the weight '", weight.names[0], "' does not match its checksum");
  if (weight.tensor.dtype == DType::Bool) normalise_bools(data, data, bytes);
}

Model read_model(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const OpenFile file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  const int64_t size = file.size();
  const std::string bytes = read_header_bytes(file, size);
  Header header = decode_header(bytes);
  const std::vector<Extent>& extents = header.extents;

  Dims order = identity_order(extents.size());
  std::ranges::sort(order, {}, [&](int64_t i) { return std::pair(extents[i].begin, extents[i].end); });
  int64_t needed = 0;
  for (const int64_t i : order) {
    check(extents[i].begin == needed, "corrupt: the weight '", header.model.weights[i].names[0], "' begins at ",
          extents[i].begin, ", expected ", needed);
    needed = extents[i].end;
  }
  const int64_t present = size - kLengthBytes - std::ssize(bytes);
  check(present == needed, present < needed ? "truncated" : "corrupt", ": it has ", present,
        " bytes of weights, expected ", needed);
  if (const int64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); needed > memory) {
    fail(ErrorKind::Memory, "too large: its weights take ", needed, " bytes, and this machine has ", memory);
  }
  for (const int64_t i : order) read_weight_data(file, extents[i], header.model.weights[i]);
  return std::move(header.model);
}

template <class Write>
void replace_atomically(const std::filesystem::path& path, const Write& write_to) {
  std::error_code error;
  const std::filesystem::path target = weakly_canonical(absolute(path, error), error);  // a link stays a link
  check(!error, error.message());
  struct stat old {};
  const bool replaces = stat(target.c_str(), &old) == 0;
  check(target.has_filename() && (!replaces || S_ISREG(old.st_mode)), "it is not a regular file");

  static std::atomic<int64_t> writes{0};
  std::filesystem::path temporary;
  int descriptor = -1;
  do {
    temporary = target.parent_path() / text(".weft-", getpid(), "-", writes++, ".tmp");
    descriptor = open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, replaces ? 0600 : 0666);
  } while (descriptor < 0 && errno == EEXIST);
  const OpenFile file(descriptor);
  try {
    write_to(file);
    if (replaces) fchmod(descriptor, old.st_mode & 0777);  // some file systems have no modes
    if (fsync(descriptor) != 0 || std::rename(temporary.c_str(), target.c_str()) != 0) fail_with_errno();
  } catch (...) {
    unlink(temporary.c_str());
    throw;
  }
  // Makes the rename last. The file is in place by now, so a folder that cannot be synced is no error.
  if (const int folder = open(target.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC); folder >= 0) {
    fsync(OpenFile(folder).descriptor());
  }
}

void write_model(const Model& model, const std::filesystem::path& path) {
  check_model(model);
  std::vector<Weight> weights = model.weights;
  // With the widest elements first, every weight is aligned to its own.
  Dims order = identity_order(weights.size());
  std::ranges::sort(order, {}, [&](int64_t i) { return std::pair(-size_of(weights[i].tensor.dtype), i); });
  Header header{model, std::vector<Extent>(weights.size())};
  int64_t offset = 0;
  for (const int64_t i : order) {
    Tensor& tensor = weights[i].tensor;
    const int64_t bytes = byte_count(tensor.sizes(), tensor.dtype);
    check(tensor.layout == Layout::contiguous(tensor.sizes()), "got strides ", tensor.strides(), " for the weight '",
          weights[i].names[0], "', expected it to be contiguous");
    if (tensor.dtype == DType::Bool) {
      const Tensor given = std::exchange(tensor, Tensor::empty(tensor.dtype, tensor.layout));
      normalise_bools(static_cast<uint8_t*>(tensor.data), static_cast<const uint8_t*>(given.data), bytes);
    }
    header.extents[i] = {offset, offset + bytes, checksum(tensor.data, bytes)};
    offset += bytes;
  }

  std::string bytes = encode_header(header);
  bytes.resize(round_up(std::ssize(bytes), kLengthBytes), ' ');
  const int64_t length = std::ssize(bytes);
  if (length > kMostHeaderBytes) {
    fail(ErrorKind::Memory, "too large: its header needs ", length, " bytes, expected at most ", kMostHeaderBytes);
  }
  decode_header(bytes);  // nothing is written that would not be read
  replace_atomically(path, [&](const OpenFile& file) {
    file.append(&length, kLengthBytes);
    file.append(bytes.data(), length);
    for (const int64_t i : order) file.append(weights[i].tensor.data, header.extents[i].end - header.extents[i].begin);
  });
}

}  // namespace

Model load(const std::filesystem::path& path) {
  try {
    return read_model(path);
  } catch (const Error& error) {
    fail(error.kind(), "cannot load ", path.string(), ": ", error.what());
  }
}

void save(const Model& model, const std::filesystem::path& path) {
  try {
    write_model(model, path);
  } catch (const Error& error) {
    fail(error.kind(), "cannot save ", path.string(), ": ", error.what());
  }
}

}  // namespace weft::serialize
