// What passes between the emulator and a kernel that the host compiler has built.
#pragma once

// It is compiled here, and as text before each kernel.
#define WEFT_SHARED_WITH_KERNELS(...) __VA_ARGS__ inline constexpr const char* kAbiSource = #__VA_ARGS__;

namespace weft::emulator {

// clang-format off
WEFT_SHARED_WITH_KERNELS(
  // A site tells one barrier or shuffle in the text from another.
  struct Hardware {
    unsigned thread;
    unsigned block;
    void (*barrier)(int site);
    unsigned long long (*shuffle_xor)(int site, unsigned mask, unsigned long long bits, int lanes);
    void (*trap)(const char* reason);
    float (*widen_half)(unsigned short bits);
    unsigned short (*narrow_half)(float value);
  };

  // The parameters are pointers, and then one structure.
  struct Entry {
    void (*run_thread)(const void* const* parameters);
    int pointers;
    int structure_bytes;
    char* shared_begin;
    char* shared_end;
  };
)
// clang-format on

// The function that each kernel's library exports.
using Connect = Entry(const Hardware* hardware);
inline constexpr const char* kConnectName = "connect_kernel";

}  // namespace weft::emulator
