/* What the probes share. Each rank that gets its answer right prints one line,
 *     probe|host=NAME|KEY=VALUE...
 * and one that does not says why and exits with an error. */
#ifndef PROBE_H
#define PROBE_H

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { ITEMS = 1 << 20 };

/* In one write, so that the lines of several ranks do not mix. */
static inline void say(const char *format, ...) {
    char host[256] = "", fields[700];
    va_list values;
    va_start(values, format);
    vsnprintf(fields, sizeof fields, format, values);
    va_end(values);
    gethostname(host, sizeof host - 1);
    printf("probe|host=%s|%s\n", host, fields);
    fflush(stdout);
}

/* Item i must be slope * (i % 1000) + offset. */
static inline void expect_line(const int *items, int slope, int offset) {
    for (int i = 0; i < ITEMS; i++) {
        if (items[i] != slope * (i % 1000) + offset) {
            say("error=item %d is %d, and should be %d", i, items[i], slope * (i % 1000) + offset);
            exit(1);
        }
    }
}

/* The sum over all ranks of what device_fill(buffer, 1, rank) wrote. */
static inline void expect_sum(const int *items, int ranks) {
    expect_line(items, ranks, ranks * (ranks - 1) / 2);
}

#ifdef __cplusplus
extern "C" {
#endif
/* The rank's first GPU. All of these exit on an error. */
const char *device_name(void);
/* Empty where the runtime does not tell one device from another. */
const char *device_identity(void);
int *device_buffer(void);
/* A kernel sets item i to slope * (i % 1000) + offset. */
void device_fill(int *buffer, int slope, int offset);
/* Waits for the device. The copy lasts until the next call. */
const int *device_read(const int *buffer);
#ifdef __cplusplus
}
#endif

#endif
