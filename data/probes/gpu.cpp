// A kernel on the rank's GPU.
#include "probe.h"

int main() {
    const char *name = device_name();
    int *buffer = device_buffer();
    device_fill(buffer, 3, 7);
    expect_line(device_read(buffer), 3, 7);
    say("done=1|name=%s|device=%s", name, device_identity());
}
