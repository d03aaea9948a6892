// What Python calls through ctypes. Loading the library registers nothing: weft_device_register() does.
//
// A function that returns `const char*` gives null on success, or else a message that lasts until this thread's next
// call. A device of -1 is this thread's current one. Tensors do not pass through here: the engine reaches a weft tensor
// by its data_ptr() on offered_devices()[index].
#pragma once

#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {

// Registers the allocator, hooks and kernels, once. PrivateUse1 must already be named "weft".
const char* weft_device_register();

const char* weft_device_count(int* count);
// Its kind, as WEFT_DEVICES spells it, and a line for people. They last until this thread's next call.
const char* weft_device_describe(int device, const char** name, const char** description);
const char* weft_device_current(int* device);
const char* weft_device_set_current(int device);

const char* weft_device_synchronize(int device);
// Drops the plans and the shim's own cache, and hands every device's free memory back.
const char* weft_device_empty_cache();
// In bytes.
const char* weft_device_memory(int device, int64_t* in_use, int64_t* peak, int64_t* reserved);
const char* weft_device_reset_peak_memory(int device);

// The default generator. Its whole state is a seed and an offset; as a tensor, those 16 bytes in the host's order.
const char* weft_device_get_random_state(int device, uint64_t* seed, uint64_t* offset);
const char* weft_device_set_random_state(int device, uint64_t seed, uint64_t offset);

// For tests: gives every call's signature the same hash.
void weft_device_collide_hashes(bool collide);
}
#pragma GCC visibility pop
