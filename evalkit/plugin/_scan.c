/* Cuts the frames off a batch of a stream's bytes, at a small part of Python's cost. scan.py describes each function. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <string.h>

typedef struct {
    const char *start;
    Py_ssize_t size;
} Bytes;

/* Narrows an item to what its frame holds, or returns false if it has no such frame. */
typedef bool (*Unframe)(Bytes *item, const Bytes *frame);

static bool unframe_line(Bytes *item, const Bytes *frame) {
    Bytes opening = frame[0], closing = frame[1];
    Py_ssize_t size = item->size - opening.size - closing.size;
    if (size <= 0 || memcmp(item->start, opening.start, opening.size) != 0) return false;
    *item = (Bytes){item->start + opening.size, size};
    return memcmp(item->start + size, closing.start, closing.size) == 0 && !memchr(item->start, '\n', size);
}

static int hex_value(char digit) {
    char lower = digit | 0x20;
    return digit >= '0' && digit <= '9' ? digit - '0' : lower >= 'a' && lower <= 'f' ? lower - 'a' + 10 : -1;
}

static bool unframe_chunk(Bytes *item, const Bytes *unused) {
    enum { MOST_DIGITS = 6 };
    Py_ssize_t size = 0, digits = 0;
    for (int value; digits < MOST_DIGITS && digits < item->size && (value = hex_value(item->start[digits])) >= 0; digits++) {
        size = 16 * size + value;
    }
    if (size == 0 || item->size != digits + size + 4 || memcmp(item->start + digits, "\r\n", 2) != 0) return false;
    *item = (Bytes){item->start + digits + 2, size};
    return memcmp(item->start + size, "\r\n", 2) == 0;
}

static PyObject *leading(PyObject *items, Unframe unframe, const Bytes *frame) {
    PyObject *contents = PyList_New(0);
    for (Py_ssize_t index = 0; contents && index < PyList_Size(items); index++) {
        Bytes item;
        if (PyBytes_AsStringAndSize(PyList_GetItem(items, index), (char **)&item.start, &item.size) < 0) {
            Py_CLEAR(contents);
        } else if (unframe(&item, frame)) {
            PyObject *content = PyBytes_FromStringAndSize(item.start, item.size);
            if (!content || PyList_Append(contents, content) < 0) Py_CLEAR(contents);
            Py_XDECREF(content);
        } else {
            break;
        }
    }
    return contents;
}

static PyObject *lines_between(PyObject *module, PyObject *arguments) {
    PyObject *items;
    Bytes frame[2];
    if (!PyArg_ParseTuple(arguments, "O!y#y#", &PyList_Type, &items, &frame[0].start, &frame[0].size, &frame[1].start,
                          &frame[1].size)) {
        return NULL;
    }
    return leading(items, unframe_line, frame);
}

static PyObject *whole_chunks(PyObject *module, PyObject *arguments) {
    PyObject *items;
    return PyArg_ParseTuple(arguments, "O!", &PyList_Type, &items) ? leading(items, unframe_chunk, NULL) : NULL;
}

static PyMethodDef functions[] = {
    {"lines_between", lines_between, METH_VARARGS, NULL},
    {"whole_chunks", whole_chunks, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_scan", .m_methods = functions};

PyMODINIT_FUNC PyInit__scan(void) { return PyModule_Create(&definition); }
