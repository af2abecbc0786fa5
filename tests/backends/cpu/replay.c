/* Runs a launch that was laid out on another machine, under a hostile floating-point mode.

   The file is a head, then for each pointer its offset and what it is relative to. Then comes the
   image, which is updated. */
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int64_t launch(void *shop, void *rows, int64_t count, int64_t work, double);
void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned);
__attribute__((weak)) void sums(void), stores(void), tile(void), finish(void);
__attribute__((weak)) void formulas(void), write_cells(void);
void gather(void), scatter(void);

struct head {
    uint64_t shop, rows, count, work, image_size, pointer_count;
    double grad_factor;
};

static const uint64_t flush_and_truncate = 1 << 24 | 3 << 22;

int main(int argc, char **argv) {
    FILE *file = fopen(argv[1], "r+b");
    int threads = atoi(argv[2]), changed = 0;
    struct head head;
    if (fread(&head, sizeof head, 1, file) != 1) return 1;
    uint64_t(*pointers)[2] = calloc(head.pointer_count, sizeof *pointers);
    char *image = aligned_alloc(64, head.image_size);
    if (fread(pointers, sizeof *pointers, head.pointer_count, file) != head.pointer_count) return 1;
    if (fread(image, head.image_size, 1, file) != 1) return 1;
    void *bases[] = {image, sums, stores, tile, finish, formulas, write_cells, gather, scatter,
                     GOMP_parallel, omp_get_thread_num};
    for (uint64_t i = 0; i < head.pointer_count; i++)
        *(uint64_t *)(image + pointers[i][0]) += (uint64_t)bases[pointers[i][1]];

#pragma omp parallel num_threads(threads)
    __asm__ volatile("msr fpcr, %0" : : "r"(flush_and_truncate));
    if (launch(image + head.shop, image + head.rows, head.count, head.work, head.grad_factor))
        return fprintf(stderr, "the formulas found a fault\n"), 1;
#pragma omp parallel num_threads(threads) reduction(+ : changed)
    {
        uint64_t mode;
        __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
        changed += mode != flush_and_truncate;
    }
    if (changed) return fprintf(stderr, "FPCR was not restored on %d threads\n", changed), 1;

    fseek(file, -(long)head.image_size, SEEK_END);
    return fwrite(image, head.image_size, 1, file) != 1 || fclose(file);
}
