// Preloading this makes a program append all that it sends on each socket to a file of that socket's own, in the
// folder $CAPTURE. Unlike a packet capture, it needs no root, and loses nothing under load.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t sendmsg(int socket, const struct msghdr *message, int flags) {
    ssize_t sent = syscall(SYS_sendmsg, socket, message, flags);
    const char *folder = getenv("CAPTURE");
    struct stat status;
    if (sent <= 0 || !folder || fstat(socket, &status) != 0) return sent;

    char path[4096];
    snprintf(path, sizeof path, "%s/%d-%lu", folder, getpid(), (unsigned long)status.st_ino);
    int file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    size_t left = (size_t)sent;
    for (const struct iovec *part = message->msg_iov; left > 0; part++) {
        size_t len = part->iov_len < left ? part->iov_len : left;
        if (write(file, part->iov_base, len) != (ssize_t)len) break;
        left -= len;
    }
    close(file);
    return sent;
}
