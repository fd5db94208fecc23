/* A program with no GPU code. It waits until the file that RELEASE names is there. */
#include <stdlib.h>
#include <unistd.h>

int main(void) {
    alarm(600);
    while (access(getenv("RELEASE"), F_OK) != 0) usleep(100000);
}
