// The one function of this system library that Rust programs, such as `tokenizers`, need to start.
// Windows has it, and Wine 8 does not.

__declspec(dllimport) unsigned char SystemFunction036(void* buffer, unsigned long size);

__declspec(dllexport) int ProcessPrng(void* buffer, unsigned long long size) {
  return SystemFunction036(buffer, (unsigned long)size);
}

int DllMainCRTStartup(void* library, unsigned long reason, void* reserved) { return 1; }
