// C++ with its standard library, calling C, on the compute node's CPU.
#include <vector>

#include "probe.h"

extern "C" void fill(int *items, int slope, int offset);

int main() {
    std::vector<int> items(ITEMS);
    fill(items.data(), 3, 7);
    expect_line(items.data(), 3, 7);
    say("done=1");
}
