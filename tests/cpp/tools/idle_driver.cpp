// A libcuda.so.1 that accepts everything and does nothing. The real cuDNN will not start without one, and hands it each
// kernel that it has built.
#define WEFT_ACCEPT(name) \
  extern "C" int name() { return 0; }
#define WEFT_GIVE_HANDLE(name)       \
  extern "C" int name(void** made) { \
    *made = made;                    \
    return 0;                        \
  }

// NOLINTBEGIN(readability-identifier-naming)
WEFT_GIVE_HANDLE(cuKernelGetFunction)
WEFT_GIVE_HANDLE(cuLibraryGetKernel)
WEFT_GIVE_HANDLE(cuLibraryLoadData)
WEFT_GIVE_HANDLE(cuLibraryLoadFromFile)
WEFT_GIVE_HANDLE(cuModuleGetFunction)
WEFT_GIVE_HANDLE(cuModuleLoadData)

WEFT_ACCEPT(cuCtxGetCurrent)
WEFT_ACCEPT(cuCtxGetLimit)
WEFT_ACCEPT(cuCtxPopCurrent)
WEFT_ACCEPT(cuCtxPushCurrent)
WEFT_ACCEPT(cuDeviceGet)
WEFT_ACCEPT(cuDeviceGetCount)
WEFT_ACCEPT(cuGetErrorName)
WEFT_ACCEPT(cuGetErrorString)
WEFT_ACCEPT(cuKernelGetAttribute)
WEFT_ACCEPT(cuKernelSetAttribute)
WEFT_ACCEPT(cuLaunchCooperativeKernel)
WEFT_ACCEPT(cuLaunchKernel)
WEFT_ACCEPT(cuLaunchKernelEx)
WEFT_ACCEPT(cuLibraryUnload)
WEFT_ACCEPT(cuLinkAddData)
WEFT_ACCEPT(cuLinkComplete)
WEFT_ACCEPT(cuLinkCreate)
WEFT_ACCEPT(cuLinkDestroy)
WEFT_ACCEPT(cuModuleUnload)
WEFT_ACCEPT(cuOccupancyMaxPotentialClusterSize)
WEFT_ACCEPT(cuStreamGetCtx)
WEFT_ACCEPT(cuStreamGetGreenCtx)
WEFT_ACCEPT(cuTensorMapEncodeIm2col)
WEFT_ACCEPT(cuTensorMapEncodeTiled)

extern "C" int cuDriverGetVersion(int* version) {
  *version = 13000;
  return 0;
}
// NOLINTEND(readability-identifier-naming)
