// A router between TUN devices that holds every IPv4 packet for a fixed time.
//
//     delay NANOSECONDS FD...
//
// The host whose address ends in .N is behind the Nth descriptor. Many kernels are built without
// netem, which would do the same.

#define _GNU_SOURCE
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { HEADER_BYTES = 20, LAST_BYTE_OF_DESTINATION = 19, MOST_BYTES = 65536, SECOND = 1000000000 };

struct packet {
    struct packet *next;
    int64_t due;
    int destination;
    ssize_t size;
    unsigned char bytes[];
};

// All packets wait equally long, so one queue keeps them in the order in which they fall due.
static struct packet *first, *last;

static void die(const char *what) {
    perror(what);
    exit(1);
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * SECOND + time.tv_nsec;
}

static void receive(int source, const struct pollfd *hosts, int count, int64_t delay) {
    static unsigned char bytes[MOST_BYTES];
    ssize_t size = read(source, bytes, sizeof bytes);
    if (size < 0) die("read");
    int host = bytes[LAST_BYTE_OF_DESTINATION] - 1;
    if (size < HEADER_BYTES || bytes[0] >> 4 != 4 || host < 0 || host >= count) return;
    struct packet *packet = malloc(sizeof *packet + size);
    if (!packet) die("malloc");
    *packet = (struct packet){NULL, now() + delay, hosts[host].fd, size};
    memcpy(packet->bytes, bytes, size);
    *(first ? &last->next : &first) = packet;
    last = packet;
}

static void deliver(void) {
    while (first && first->due <= now()) {
        struct packet *packet = first;
        if (write(packet->destination, packet->bytes, packet->size) < 0) die("write");
        first = packet->next;
        free(packet);
    }
}

int main(int argc, char **argv) {
    int64_t delay = atoll(argv[1]);
    int count = argc - 2;
    struct pollfd hosts[count];
    for (int i = 0; i < count; i++) hosts[i] = (struct pollfd){atoi(argv[i + 2]), POLLIN, 0};
    prctl(PR_SET_TIMERSLACK, 1);  // by default a timer may be 50 microseconds late
    for (;;) {
        deliver();
        int64_t left = first ? first->due - now() : SECOND;
        if (left < 0) left = 0;
        struct timespec wait = {left / SECOND, left % SECOND};
        if (ppoll(hosts, count, &wait, NULL) < 0) die("ppoll");
        for (int i = 0; i < count; i++)
            if (hosts[i].revents) receive(hosts[i].fd, hosts, count, delay);
    }
}
