/* Serves an exported filter over stdin and stdout. Requests and replies are doubles; c_programs.py is the other end. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "safegym_filter.h"

enum { FLUSH, RESET, RESTART, SCENE, SCAN, FILTER, ADMITS, TIME, STACK };
enum { PLANTS = 2000, MOST = 1 << 14, FENCE = 16, PAINT = 0xA5, DEPTH = 1 << 15 };

static struct { double code, value, breach, control[SAFEGYM_CONTROLS]; } reply;
static unsigned char *memories[PLANTS];
static double given[MOST];

/* Each plant's memory has another alignment, starts as rubbish, and has a fence on both sides. */
static unsigned char *memory_of(int plant) {
    if (!memories[plant]) {
        size_t size = safegym_memory_size() + 2 * FENCE + 64;
        memories[plant] = (unsigned char *)memset(malloc(size), PAINT, size) + FENCE + (plant + 1) % 64;
    }
    for (int i = 0; i < FENCE; i++)
        if (memories[plant][-1 - i] != PAINT || memories[plant][SAFEGYM_MEMORY_SIZE + i] != PAINT) exit(3);
    return memories[plant];
}

static void filter(void *memory) {
    reply.code = safegym_filter(memory, given, given + SAFEGYM_STATES, reply.control);
}

static int breach(void *memory) {
    static const char *const names[] = SAFEGYM_STATE_NAMES;
    const char *name = safegym_breach(memory);
    for (int i = 0; name && i < SAFEGYM_STATES; i++)
        if (!strcmp(name, names[i])) return i;
    return name && !*name ? -1 : -2;
}

/* How much of the stack below the caller was used since the last call. */
__attribute__((noinline)) static int repaint(void) {
    unsigned char space[DEPTH];
    volatile unsigned char *below = space;
    int unused = 0;
    __asm__("" : "+r"(below));
    while (unused < DEPTH && below[unused] == PAINT) unused++;
    for (int i = 0; i < DEPTH; i++) below[i] = PAINT;
    return DEPTH - unused;
}

static void serve(int request, void *memory, size_t count) {
    (void)count;
#if SAFEGYM_BODY
    static safegym_obstacle obstacles[MOST / 8];
    if (request == SCENE) reply.code = safegym_set_scene(memory, memcpy(obstacles, given, 8 * count), count / 8);
#endif
#if SAFEGYM_BODY == 2
    if (request == SCAN) {
        static float ranges[MOST / 8];
        safegym_lidar lidar = {given[0], given[1], given[2], given[3], given[4], given[5], given[6]};
        for (size_t i = 7; i < count; i++) ranges[i - 7] = (float)given[i];
        reply.code = safegym_from_scan(&lidar, ranges, count - 7, obstacles);
        safegym_set_scene(memory, obstacles, (size_t)(int)reply.code);
    }
#endif
    if (request == RESET) safegym_reset(memory);
    if (request == RESTART) {
        const double *under_way = given + 2, *actuators = under_way + (int)given[0];
        reply.code = safegym_restart(memory, given[0] ? under_way : NULL, given[1] ? actuators : NULL);
    }
    if (request == FILTER) filter(memory), reply.value = safegym_last_value(memory), reply.breach = breach(memory);
    if (request == ADMITS) reply.code = safegym_admits(memory, given), reply.value = safegym_value(memory, given);
    if (request == STACK) repaint(), filter(memory), reply.value = repaint();
#ifdef __linux__
    for (int repeat = 0; request == TIME && repeat < given[count - 1]; repeat++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start), filter(memory), clock_gettime(CLOCK_MONOTONIC, &end);
        double seconds = (double)(end.tv_sec - start.tv_sec) + 1e-9 * (double)(end.tv_nsec - start.tv_nsec);
        if (!repeat || seconds < reply.value) reply.value = seconds;
    }
#endif
}

int main(void) {
    double head[3];
    while (fread(head, sizeof head, 1, stdin)) {
        size_t count = (size_t)head[2];
        if (count > MOST || fread(given, sizeof(double), count, stdin) != count) return 2;
        memset(&reply, 0, sizeof reply);
        if (head[0] == FLUSH) fflush(stdout);
        else serve((int)head[0], memory_of((int)head[1]), count), fwrite(&reply, sizeof reply, 1, stdout);
    }
    return 0;
}
