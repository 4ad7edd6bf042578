/* Preloaded into a process: each sync is put to the disk in disk.py, which answers with an errno or zero. */

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

int fsync(int descriptor) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", getenv("TEST_DISK"));
    unsigned char answer = EIO;
    int disk = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(disk, (struct sockaddr *)&address, sizeof address) == 0) {
        dprintf(disk, "/proc/%d/fd/%d\n", getpid(), descriptor);
        while (read(disk, &answer, 1) < 0 && errno == EINTR) {}
    }
    close(disk);
    errno = answer;
    return answer ? -1 : 0;
}

int fdatasync(int descriptor) { return fsync(descriptor); }
