/* Makes some system calls, and prints how each went. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/personality.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static void *nothing(void *unused) { return unused; }

static void tell(const char *name, long result) {
    printf("%s=%s ", name, result >= 0 ? "ok" : errno == EPERM ? "refused" : errno == ENOSYS ? "absent" : "failed");
}

/* Asks for a socket as a 32-bit program does. A kernel without 32-bit calls kills the caller, hence the child. */
static int old_way_is_open(void) {
#ifdef __x86_64__
    int status;
    if (fork() == 0) {
        int result;
        __asm__ volatile("int $0x80" : "=a"(result) : "a"(102), "b"(1), "c"(0) : "memory", "r8", "r9", "r10", "r11");
        _exit(result != -EPERM);
    }
    wait(&status);
    return WIFEXITED(status) && WEXITSTATUS(status);
#else
    return 0;
#endif
}

int main(void) {
    pthread_t thread;
    int unread;
    tell("thread", -pthread_create(&thread, NULL, nothing, NULL));
    pthread_join(thread, NULL);
    tell("ioctl", ioctl(1, FIONREAD, &unread));
    tell("files", unshare(CLONE_FILES));
    tell("namespace", unshare(CLONE_NEWUSER));
    tell("keyring", syscall(SYS_keyctl, 0, -1, 1));
    tell("crypto", socket(AF_ALG, SOCK_SEQPACKET, 0));
    printf("socketcall=%s ", old_way_is_open() ? "open" : "shut");
    tell("fixed-addresses", personality(ADDR_NO_RANDOMIZE));
    tell("clone3", syscall(SYS_clone3, NULL, 0));
    return 0;
}
