/* Reads sockets in a thread that holds no GIL, and keeps each read with its kernel timestamp until Python takes it.
 *
 * The socket's next packet overwrites the timestamp, so reading must never wait for Python. Python, in turn, is far
 * cheaper when it gets many reads at once. So the thread wakes it for a socket only when a reply may be over, has
 * paused, or has filled its buffer. A wrong guess about that delays the parsing, and changes no byte and no stamp.
 *
 * One mutex guards everything. Python holds it only to swap pointers, and the thread for one read at a time, which is
 * also why a socket cannot be closed in mid-read. reader.py is the other half.
 */
#define _GNU_SOURCE
#include <Python.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    READ_SIZE = 1 << 16,
    WAKE_AT = 1 << 16,   /* bytes held for one socket at which Python is woken */
    STOP_AT = 1 << 20,   /* and at which the socket is left unread until Python has taken them */
    MOST_EVENTS = 1 << 14,
    MOST_STALLS = 256,
    TICK_MS = 10,
    BUSY_READS = 200,    /* in one window */
    GAP_BINS = 32,       /* powers of two, in microseconds */
    SIZE_SLACK = 12,     /* bytes by which one token's chunk differs from the next */
};
static const double WINDOW = 0.1, NOTABLE_STALL = 0.004, LONGEST_PAUSE = 0.25;
static const double NAP_FRACTION = 0.1, SHORTEST_NAP = 0.0003, LONGEST_NAP = 0.002;

typedef enum { OPEN, CLOSED, BROKEN } Ending;

/* In a socket's buffer, each read's bytes follow one of these. */
typedef struct {
    double stamp; /* wall-clock seconds, or 0 if the kernel gave none */
    double read_at;
    uint32_t size;
} Head;

typedef struct {
    char *held;
    size_t size, room, last_room;
    double last_stamp, wake_at, stopped_at;
    ssize_t last_size;
    Ending ending;
    bool watched, encrypted, queued;
} Inbox;

typedef struct {
    PyObject_HEAD
    pthread_t thread;
    pthread_mutex_t lock;
    int epoll, bell; /* the bell is an eventfd, which Python's loop watches */
    bool running, stopping, must_ring;
    Inbox *inboxes; /* by descriptor */
    int *queue;     /* the descriptors for which Python is wanted, each at most once */
    int capacity, queued;
    struct { double at, seconds; } stalls[MOST_STALLS];
    int stall_count;
    /* Only the thread uses these. */
    bool busy;
    double nap;
    int reads, gaps[GAP_BINS];
    struct epoll_event events[MOST_EVENTS];
    char scratch[READ_SIZE];
} Reader;

/* On the clock of Python's perf_counter. */
static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Edge-triggered, so watching a socket anew has it reported again, after the others' turn. */
static int watch(Reader *self, int operation, int fd) {
    struct epoll_event event = {.events = EPOLLIN | EPOLLRDHUP | EPOLLET, .data.fd = fd};
    return epoll_ctl(self->epoll, operation, fd, &event);
}

static void hand_over(Reader *self, int fd) {
    self->inboxes[fd].wake_at = 0;
    if (self->inboxes[fd].queued) return;
    self->inboxes[fd].queued = self->must_ring = true;
    self->queue[self->queued++] = fd;
}

static void note_stall(Reader *self, double at, double seconds) {
    if (seconds <= NOTABLE_STALL) return;
    if (self->stall_count == MOST_STALLS) {
        self->stalls[MOST_STALLS - 1].seconds += seconds;
        return;
    }
    self->stalls[self->stall_count].at = at;
    self->stalls[self->stall_count++].seconds = seconds;
}

static bool ends_with(const char *data, size_t size, const char *end) {
    size_t length = strlen(end);
    return size >= length && memcmp(data + size - length, end, length) == 0;
}

/* Whether a read ends with an HTTP chunk that ends an SSE event or a JSON line. A body's last chunk is empty. */
static bool ends_in_mid_stream(const char *data, size_t size) {
    return ends_with(data, size, "\n\n\r\n") || ends_with(data, size, "\r\n\r\n\r\n") || ends_with(data, size, "}\n\r\n");
}

static bool can_wait(const Reader *self, const Inbox *inbox, ssize_t size) {
    if (!inbox->encrypted) return ends_in_mid_stream(self->scratch, size);
    /* Tokens come in reads of one size, and a reply's end seldom does. That is a guess, made only under load. */
    return self->busy && labs(size - inbox->last_size) <= SIZE_SLACK;
}

static bool keep(Inbox *inbox, Head head, const char *data) {
    size_t needed = inbox->size + sizeof head + head.size;
    if (needed > inbox->room) {
        size_t room = needed < 2048 ? 4096 : 2 * needed;
        if (room < inbox->last_room) room = inbox->last_room; /* or each batch is copied anew at every doubling */
        char *larger = realloc(inbox->held, room);
        if (!larger) return false;
        inbox->held = larger;
        inbox->room = room;
    }
    memcpy(inbox->held + inbox->size, &head, sizeof head);
    memcpy(inbox->held + inbox->size + sizeof head, data, head.size);
    inbox->size = needed;
    return true;
}

static double stamp_of(struct msghdr *message) {
    struct cmsghdr *control = CMSG_FIRSTHDR(message);
    struct timespec stamp;
    if (!control || control->cmsg_type != SCM_TIMESTAMPNS || control->cmsg_len < CMSG_LEN(sizeof stamp)) return 0;
    memcpy(&stamp, CMSG_DATA(control), sizeof stamp);
    return stamp.tv_sec + stamp.tv_nsec * 1e-9;
}

static void read_once(Reader *self, int fd, uint32_t events) {
    Inbox *inbox = &self->inboxes[fd];
    if (!inbox->watched || inbox->ending || inbox->stopped_at) return;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct timespec))];
    struct iovec into = {self->scratch, READ_SIZE};
    struct msghdr message = {.msg_iov = &into, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    ssize_t size = recvmsg(fd, &message, MSG_DONTWAIT);
    if (size < 0 && errno == EAGAIN) return;
    Head head = {size > 0 ? stamp_of(&message) : 0, now(), size};
    if (size <= 0 || !keep(inbox, head, self->scratch)) {
        inbox->ending = size == 0 ? CLOSED : BROKEN;
        hand_over(self, fd);
        return;
    }
    /* Without timestamps the time of the read is used, so the gap counts as too short for any nap. */
    double gap = head.stamp ? head.stamp - inbox->last_stamp : 0;
    self->gaps[gap < 1e-6 ? 0 : gap > 1000 ? GAP_BINS - 1 : 63 - __builtin_clzll((uint64_t)(gap * 1e6) | 1)]++;
    self->reads++;
    if (inbox->size < WAKE_AT && can_wait(self, inbox, size)) {
        inbox->wake_at = head.read_at + (3 * gap < LONGEST_PAUSE ? 3 * gap + TICK_MS / 1e3 : LONGEST_PAUSE);
    } else {
        hand_over(self, fd);
    }
    inbox->last_stamp = head.stamp;
    inbox->last_size = size;
    if (inbox->size >= STOP_AT) {
        inbox->stopped_at = head.read_at;
    } else if (size == READ_SIZE || events != EPOLLIN) {
        watch(self, EPOLL_CTL_MOD, fd);
    }
}

static void hand_over_paused(Reader *self, double time) {
    for (int fd = 0; fd < self->capacity; fd++) {
        if (self->inboxes[fd].wake_at && self->inboxes[fd].wake_at < time) hand_over(self, fd);
    }
}

/* A short sleep lets chunks accumulate, which saves most of the wake-ups. A timestamp would be lost if one socket got
 * two chunks within it, so it lasts a small fraction of the 10th percentile of the gaps between chunks. */
static void choose_nap(Reader *self, double elapsed) {
    int bin = 0;
    for (int shorter = self->gaps[0]; shorter < self->reads / 10; shorter += self->gaps[bin]) bin++;
    double nap = NAP_FRACTION * 1e-6 * (1ull << bin);
    self->busy = self->reads / elapsed > BUSY_READS / WINDOW;
    self->nap = !self->busy || nap < SHORTEST_NAP ? 0 : nap < LONGEST_NAP ? nap : LONGEST_NAP;
    self->reads = 0;
    memset(self->gaps, 0, sizeof self->gaps);
}

/* From Linux 6.12, a thread that asks for a short slice is run first when it wakes. That needs no privilege. */
static void ask_for_short_slices(void) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } attributes;
    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) == 0) {
        attributes.runtime = 100000;
        syscall(SYS_sched_setattr, 0, &attributes, 0);
    }
}

static void *read_all(void *argument) {
    Reader *self = argument;
    double swept = now(), decided = swept, ended = swept;
    ask_for_short_slices();
    for (bool stopping = false; !stopping;) {
        double began = ended, allowed = self->nap + TICK_MS / 1e3;
        if (self->nap) nanosleep(&(struct timespec){0, self->nap * 1e9}, NULL);
        int count = epoll_wait(self->epoll, self->events, MOST_EVENTS, TICK_MS);
        double woke = now(), due = woke < began + allowed ? woke : began + allowed;
        for (int index = 0; index < count; index++) {
            pthread_mutex_lock(&self->lock);
            read_once(self, self->events[index].data.fd, self->events[index].events);
            pthread_mutex_unlock(&self->lock);
        }
        ended = now();
        pthread_mutex_lock(&self->lock);
        /* A stamp understates a long stall, since a later packet replaces it. The lateness of this loop does not. */
        note_stall(self, due, ended - due);
        if (ended - swept >= TICK_MS / 1e3) hand_over_paused(self, swept = ended);
        bool ring = self->must_ring;
        self->must_ring = false;
        stopping = self->stopping;
        pthread_mutex_unlock(&self->lock);
        if (ring) eventfd_write(self->bell, 1);
        if (ended - decided >= WINDOW) {
            choose_nap(self, ended - decided);
            decided = ended;
        }
    }
    return NULL;
}

/* What Python calls. */

static bool make_room(Reader *self, int fd) {
    if (fd < self->capacity) return true;
    int capacity = fd + fd / 2 + 64;
    int *queue = realloc(self->queue, capacity * sizeof *queue);
    if (!queue) return false;
    self->queue = queue;
    Inbox *inboxes = realloc(self->inboxes, capacity * sizeof *inboxes);
    if (!inboxes) return false;
    memset(inboxes + self->capacity, 0, (capacity - self->capacity) * sizeof *inboxes);
    self->inboxes = inboxes;
    self->capacity = capacity;
    return true;
}

/* Only Python changes `capacity` and `watched`, so this needs no lock. */
static int watched_descriptor(Reader *self, PyObject *number) {
    long fd = PyLong_AsLong(number);
    if (fd >= 0 && fd < self->capacity && self->inboxes[fd].watched) return fd;
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_KeyError, "that socket is not watched");
    return -1;
}

static PyObject *reader_add(Reader *self, PyObject *arguments) {
    int fd, encrypted, error = 0;
    if (!PyArg_ParseTuple(arguments, "ip", &fd, &encrypted)) return NULL;
    pthread_mutex_lock(&self->lock);
    if (watch(self, EPOLL_CTL_ADD, fd) != 0) {
        error = errno;
    } else if (!make_room(self, fd)) {
        error = ENOMEM;
        watch(self, EPOLL_CTL_DEL, fd);
    } else {
        free(self->inboxes[fd].held);
        self->inboxes[fd] = (Inbox){.watched = true, .encrypted = encrypted, .queued = self->inboxes[fd].queued};
    }
    pthread_mutex_unlock(&self->lock);
    if (!error) Py_RETURN_NONE;
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *reader_remove(Reader *self, PyObject *number) {
    int fd = watched_descriptor(self, number);
    if (fd < 0) return NULL;
    pthread_mutex_lock(&self->lock);
    watch(self, EPOLL_CTL_DEL, fd);
    free(self->inboxes[fd].held);
    self->inboxes[fd] = (Inbox){.queued = self->inboxes[fd].queued};
    pthread_mutex_unlock(&self->lock);
    Py_RETURN_NONE;
}

/* Steals the reference to `item`. */
static bool append(PyObject *list, PyObject *item) {
    bool appended = item && PyList_Append(list, item) == 0;
    Py_XDECREF(item);
    return appended;
}

static PyObject *reader_take(Reader *self, PyObject *number) {
    int fd = watched_descriptor(self, number);
    if (fd < 0) return NULL;
    pthread_mutex_lock(&self->lock);
    Inbox *inbox = &self->inboxes[fd], taken = *inbox;
    inbox->held = NULL;
    if (taken.size) inbox->last_room = taken.size < WAKE_AT ? 2 * taken.size : 0;
    inbox->size = inbox->room = 0;
    inbox->wake_at = inbox->stopped_at = 0;
    if (taken.stopped_at) {
        note_stall(self, taken.stopped_at, now() - taken.stopped_at);
        watch(self, EPOLL_CTL_MOD, fd);
    }
    pthread_mutex_unlock(&self->lock);
    PyObject *reads = PyList_New(0), *stamps = PyList_New(0), *times = PyList_New(0);
    bool sound = reads && stamps && times;
    Head head;
    for (size_t at = 0; sound && at < taken.size; at += sizeof head + head.size) {
        memcpy(&head, taken.held + at, sizeof head);
        sound = append(reads, PyBytes_FromStringAndSize(taken.held + at + sizeof head, head.size))
             && append(stamps, PyFloat_FromDouble(head.stamp)) && append(times, PyFloat_FromDouble(head.read_at));
    }
    free(taken.held);
    PyObject *result = sound ? PyTuple_Pack(3, reads, stamps, times) : NULL;
    Py_XDECREF(reads);
    Py_XDECREF(stamps);
    Py_XDECREF(times);
    return result;
}

static PyObject *reader_ready(Reader *self, PyObject *unused) {
    eventfd_t rings;
    eventfd_read(self->bell, &rings);
    struct { int fd, ending; } *found = malloc((self->capacity + 1) * sizeof *found);
    if (!found) return PyErr_NoMemory();
    int count = 0;
    pthread_mutex_lock(&self->lock);
    for (int index = 0; index < self->queued; index++) {
        Inbox *inbox = &self->inboxes[self->queue[index]];
        inbox->queued = false;
        found[count].fd = self->queue[index];
        found[count].ending = inbox->ending;
        count += inbox->watched;
    }
    self->queued = 0;
    pthread_mutex_unlock(&self->lock);
    PyObject *list = PyList_New(0);
    for (int index = 0; list && index < count; index++) {
        if (!append(list, Py_BuildValue("ii", found[index].fd, found[index].ending))) Py_CLEAR(list);
    }
    free(found);
    return list;
}

static PyObject *reader_stalls(Reader *self, PyObject *unused) {
    __typeof__(self->stalls) stalls;
    pthread_mutex_lock(&self->lock);
    int count = self->stall_count;
    memcpy(stalls, self->stalls, count * sizeof *stalls);
    self->stall_count = 0;
    pthread_mutex_unlock(&self->lock);
    PyObject *list = PyList_New(0);
    for (int index = 0; list && index < count; index++) {
        if (!append(list, Py_BuildValue("dd", stalls[index].at, stalls[index].seconds))) Py_CLEAR(list);
    }
    return list;
}

static PyObject *reader_fileno(Reader *self, PyObject *unused) { return PyLong_FromLong(self->bell); }

static void stop(Reader *self) {
    if (self->running) {
        self->running = false;
        pthread_mutex_lock(&self->lock);
        self->stopping = true;
        pthread_mutex_unlock(&self->lock);
        pthread_join(self->thread, NULL);
    }
    if (self->epoll >= 0) close(self->epoll);
    if (self->bell >= 0) close(self->bell);
    self->epoll = self->bell = -1;
}

static PyObject *reader_close(Reader *self, PyObject *unused) {
    stop(self);
    Py_RETURN_NONE;
}

static PyObject *reader_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    Reader *self = (Reader *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    pthread_mutex_init(&self->lock, NULL);
    self->epoll = epoll_create1(EPOLL_CLOEXEC);
    self->bell = self->epoll < 0 ? -1 : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (self->bell >= 0) {
        sigset_t all, before; /* signals are for Python's threads */
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        errno = pthread_create(&self->thread, NULL, read_all, self);
        self->running = errno == 0;
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    if (self->running) return (PyObject *)self;
    PyErr_SetFromErrno(PyExc_OSError);
    Py_DECREF(self);
    return NULL;
}

static void reader_free(Reader *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    stop(self);
    for (int fd = 0; fd < self->capacity; fd++) free(self->inboxes[fd].held);
    free(self->inboxes);
    free(self->queue);
    pthread_mutex_destroy(&self->lock);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* _reader.pyi describes each. */
static PyMethodDef methods[] = {
    {"add", (PyCFunction)reader_add, METH_VARARGS, NULL},
    {"remove", (PyCFunction)reader_remove, METH_O, NULL},
    {"take", (PyCFunction)reader_take, METH_O, NULL},
    {"ready", (PyCFunction)reader_ready, METH_NOARGS, NULL},
    {"stalls", (PyCFunction)reader_stalls, METH_NOARGS, NULL},
    {"fileno", (PyCFunction)reader_fileno, METH_NOARGS, NULL},
    {"close", (PyCFunction)reader_close, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyType_Slot slots[] = {{Py_tp_new, reader_new}, {Py_tp_dealloc, reader_free}, {Py_tp_methods, methods}, {0, NULL}};
static PyType_Spec spec = {"_reader.Reader", sizeof(Reader), 0, Py_TPFLAGS_DEFAULT, slots};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_reader"};

PyMODINIT_FUNC PyInit__reader(void) {
    PyObject *module = PyModule_Create(&definition), *type = module ? PyType_FromSpec(&spec) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Reader", type) < 0) Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
