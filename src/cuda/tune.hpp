#pragma once
#include <cstdlib>
#include <string>
inline int tune(const char* name, int otherwise = 0) { const char* v = getenv(name); return v && *v ? atoi(v) : otherwise; }
