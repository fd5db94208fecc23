// A kernel through the project's Kokkos, in its default execution space.
#include <Kokkos_Core.hpp>

#include "probe.h"

int main(int argc, char **argv) {
    Kokkos::ScopeGuard kokkos(argc, argv);
    Kokkos::View<int *> items("items", size_t(ITEMS));
    Kokkos::parallel_for(
        "fill", size_t(ITEMS), KOKKOS_LAMBDA(int i) { items(i) = 3 * (i % 1000) + 7; });
    auto copy = Kokkos::create_mirror_view_and_copy(Kokkos::HostSpace(), items);
    expect_line(copy.data(), 3, 7);
    using Space = Kokkos::DefaultExecutionSpace;
    bool on_host = std::is_same<Space, Kokkos::DefaultHostExecutionSpace>::value;
    say("done=1|name=%s|on_host=%d", Space::name(), int(on_host));
}
