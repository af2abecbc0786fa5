/* Three processes sum floats through the ARM build of the collective. Exits 0 if all are right.
   The records are those of hoststep/_backends/cpu/collective.py. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

struct state { int64_t step; void *base; int64_t rank, ranks, spin; void *libc, *addresses, *stream; };
struct plan { struct state *state; int64_t tag, itemsize; void *kernel; int64_t sliced_from; };
int64_t begin(struct plan *, float *, int64_t), resume(struct plan *, float *, int64_t);
void sum(void), stream(void);

static int run(void *base, int rank) {
    void *libc[] = {syscall, clock_gettime, memcpy}, *addresses[4];
    struct state state = {0, base, rank, 3, 2000, libc, addresses, stream};
    struct plan plan = {&state, 1, sizeof(float), sum, 4096};
    int stalls = 0;
    if (rank == 2) usleep(200000);
    for (int64_t length = 1; length < 1000000; length = 3 * length + 1) {
        float *data = malloc(length * sizeof(float));
        for (int64_t i = 0; i < length; i++) data[i] = i + rank;
        int64_t status = begin(&plan, data, length);
        for (; status == STALLED || status == WOKEN; status = resume(&plan, data, length))
            stalls += status == STALLED;
        if (status != DONE) return 1;
        for (int64_t i = 0; i < length; i++)
            if (data[i] != 3 * i + 3) return 1;
        free(data);
    }
    return stalls > 1000; /* A futex call that failed would return at once, again and again. */
}

int main(void) {
    void *base = mmap(0, 3 * REGION_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int rank = 0; rank < 3; rank++)
        if (fork() == 0) {
            alarm(60);
            return run(base, rank);
        }
    int failed = 0;
    for (int status; wait(&status) > 0;) failed |= status != 0;
    return failed;
}
