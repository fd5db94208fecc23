// load SECONDS MEBIBYTES [CHILDREN MEBIBYTES]: each process burns that CPU time. The children share
// their parent's memory, and each adds its own.
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static void hold(const char *mebibytes) {
    size_t bytes = (size_t)atoi(mebibytes) << 20;
    int how = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
    if (bytes && mmap(NULL, bytes, PROT_READ | PROT_WRITE, how, -1, 0) == MAP_FAILED) exit(1);
}

int main(int count, char **words) {
    hold(words[2]);
    for (int children = count > 3 ? atoi(words[3]) : 0; children > 0; children--) {
        if (fork() == 0) {
            hold(words[4]);
            break;
        }
    }
    while (clock() < atof(words[1]) * CLOCKS_PER_SEC) {
        // These take the guest's time and hardly any of QEMU's. A pause gives its other CPUs their turn.
        for (int turn = 0; turn < 500; turn++) __asm__ volatile(".rept 400; nop; .endr");
        __asm__ volatile("pause");
    }
    int status, has_failed = 0;
    while (wait(&status) > 0) has_failed |= status != 0;
    return has_failed;
}
