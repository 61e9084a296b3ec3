// What the simulated libcuda.so.1 exports beside the driver's own functions. control.h documents
// it.
#pragma once

#include <cstdint>

inline constexpr int COMMPOOL_SIM_SOME_ERROR = -1;

extern "C" {
int64_t commpool_sim_count(const char* name);
void commpool_sim_fail(const char* function, int64_t call, int result);
void commpool_sim_clear_faults();
const char* commpool_sim_take_violations();
}
