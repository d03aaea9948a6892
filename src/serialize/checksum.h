#pragma once

#include <cstdint>

namespace weft::serialize {

// The CRC-32 of zlib, PNG and Python's zlib.crc32. `before` is that of the bytes that precede these.
uint32_t checksum(const void* data, int64_t bytes, uint32_t before = 0);

}  // namespace weft::serialize
