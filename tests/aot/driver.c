/* Runs the library `model` on the tensors in its input, end to end, and writes the outputs likewise.
 *
 * Three contexts run at once, each several times. One has every tensor right after a page that may not be touched, one
 * right before such a page, and one at an odd address. All must agree.
 */
#define _GNU_SOURCE
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "model.h"

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(9)))

enum placing { AT_START, AT_END, ODD, PLACINGS };

static struct job {
    model_context *context;
    const void *inputs[model_INPUTS + 1];
    void *outputs[model_OUTPUTS + 1];
    int status;
} jobs[PLACINGS];

static char *guarded(size_t bytes, int placing) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), inner = (bytes / page + 1) * page;
    char *memory = mmap(NULL, inner + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(memory != MAP_FAILED && !mprotect(memory + page, inner, PROT_READ | PROT_WRITE));
    memset(memory + page, 0xFF, inner);
    return memory + page + (placing == AT_END ? inner - bytes : placing == ODD ? 1 : 0);
}

static void *work(void *argument) {
    struct job *job = argument;
    for (int pass = 0; pass < 2; pass++) job->status = model_run(job->context, job->inputs, job->outputs);
    return NULL;
}

int main(void) {
    for (int placing = 0; placing < PLACINGS; placing++) {
        struct job *job = &jobs[placing];
        if (!(job->context = model_create(placing + 1))) return 3;
        for (int i = 0; i < model_INPUTS; i++) {
            size_t bytes = model_inputs[i].bytes;
            char *tensor = guarded(bytes, placing);
            if (placing == 0) REQUIRE(fread(tensor, 1, bytes, stdin) == bytes);
            else memcpy(tensor, jobs[0].inputs[i], bytes);
            job->inputs[i] = tensor;
        }
        for (int i = 0; i < model_OUTPUTS; i++) job->outputs[i] = guarded(model_outputs[i].bytes, placing);
    }
    REQUIRE(model_run(jobs[0].context, jobs[0].inputs, NULL) && *model_last_error(jobs[0].context));

    size_t held = mallinfo2().uordblks;
    work(&jobs[1]);
    REQUIRE(mallinfo2().uordblks == held);

    pthread_t threads[PLACINGS];
    for (int i = 0; i < PLACINGS; i++) REQUIRE(!pthread_create(&threads[i], NULL, work, &jobs[i]));
    for (int i = 0; i < PLACINGS; i++) REQUIRE(!pthread_join(threads[i], NULL) && jobs[i].status == jobs[0].status);
    if (jobs[0].status) {
        fprintf(stderr, "%s\n%s\n", model_strerror(jobs[0].status), model_last_error(jobs[1].context));
        return 1;
    }
    for (int i = 0; i < model_OUTPUTS; i++) {
        size_t bytes = model_outputs[i].bytes;
        for (int placing = 1; placing < PLACINGS; placing++)
            REQUIRE(!memcmp(jobs[0].outputs[i], jobs[placing].outputs[i], bytes));
        fwrite(jobs[0].outputs[i], 1, bytes, stdout);
    }
    fprintf(stderr, "%s\n", model_cpu(jobs[0].context));
    for (int i = 0; i < PLACINGS; i++) model_destroy(jobs[i].context);
    return 0;
}
