#include "probe.h"

void fill(int *items, int slope, int offset) {
    for (int i = 0; i < ITEMS; i++) items[i] = slope * (i % 1000) + offset;
}
